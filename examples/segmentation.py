"""Trains a small PyTorch network to label every pixel.

python examples/segmentation.py IMAGES MASKS --classes 21 [--epochs 5] [--size 128]

Each PNG in MASKS holds the class ids of the JPEG of the same name in IMAGES, as in Pascal VOC.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import feedline as fl
from feedline import vision as V

IGNORED = 255


def network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, dilation in (3, 1), (16, 2), (16, 4):
        layers += [nn.Conv2d(before, 16, 3, 1, dilation, dilation), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(16, classes, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network to label every pixel.")
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--size", type=int, default=128)
    arguments = parser.parse_args()

    pairs = [
        {"image": str(arguments.images / f"{mask.stem}.jpg"), "mask": str(mask)}
        for mask in sorted(arguments.masks.glob("*.png"))
    ]
    files = fl.source(pairs).cache().read_files("image").read_files("mask")
    train_files, held_out_files = files.random_split([0.8, 0.2])
    size, normalize = arguments.size, V.Normalize(0.45, 0.25)
    augment = [
        V.ScaleJitter((size, size), (0.5, 2)),
        V.RandomCrop(size, pad_if_needed=True, fill={"image": 0, "mask": IGNORED}),
        V.RandomHorizontalFlip(),
        normalize,
    ]
    crops = V.transform(train_files, augment, masks="mask")
    whole = V.transform(held_out_files, [V.Resize((size, size)), normalize], masks="mask")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train = fl.Loader(crops, 8, shuffle=True, framework="torch", device=device)
    held_out = fl.Loader(whole, 32, framework="torch", device=device)

    torch.manual_seed(0)
    model = network(arguments.classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    loss = nn.CrossEntropyLoss(ignore_index=IGNORED)
    for epoch in range(arguments.epochs):
        model.train()
        for batch in train:
            optimizer.zero_grad()
            loss(model(batch["image"]), batch["mask"].long()).backward()
            optimizer.step()
        model.eval()
        right = labelled = 0
        with torch.no_grad():
            for batch in held_out:
                right += (model(batch["image"]).argmax(1) == batch["mask"]).sum().item()
                labelled += (batch["mask"] != IGNORED).sum().item()
        print(f"epoch {epoch}: {right / labelled:.1%} of the held-out pixels are right")


if __name__ == "__main__":
    main()
