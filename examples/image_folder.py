"""Trains a small PyTorch network on a folder with a subfolder for each class.

python examples/image_folder.py FOLDER [--epochs 5] [--size 64]
"""

import argparse

import torch
from torch import nn

import feedline as fl
from feedline import vision as V


def network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in (3, 16), (16, 32), (32, 64):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(4, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network on a folder of images.")
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--size", type=int, default=64)
    arguments = parser.parse_args()

    files = fl.read(arguments.folder)
    train_files, held_out_files = files.random_split([0.8, 0.2])
    size, normalize = arguments.size, V.Normalize(0.5, 0.25)
    augment = [V.RandomResizedCrop(size, (0.4, 1)), V.RandomHorizontalFlip(), normalize]
    crops = V.transform(train_files, augment)
    centres = V.transform(held_out_files, [V.Resize(size), V.CenterCrop(size), normalize])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train = fl.Loader(crops, 32, shuffle=True, framework="torch", device=device)
    held_out = fl.Loader(centres, 128, framework="torch", device=device)
    print(f"{len(files)} images of {len(files.classes)} classes, by {V.backend().jpeg}")

    torch.manual_seed(0)
    model = network(len(files.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(arguments.epochs):
        for batch in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
        with torch.no_grad():
            right = sum((model(b["image"]).argmax(1) == b["label"]).sum().item() for b in held_out)
        print(f"epoch {epoch}: {right / len(centres):.1%} of the held-out images are right")


if __name__ == "__main__":
    main()
