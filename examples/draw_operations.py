"""Draws the manual's picture of the image operations.

python examples/draw_operations.py docs/operations.png
"""

import sys

import numpy as np
from PIL import Image, ImageDraw

from feedline import vision as V

WIDTH, HEIGHT, COLUMNS, GAP, CAPTION = 160, 120, 6, 8, 20
OPERATIONS = [
    V.Resize(80),
    V.CenterCrop(80),
    V.RandomCrop(110, padding=30),
    V.RandomResizedCrop(120, (0.2, 0.4)),
    V.RandomHorizontalFlip(1),
    V.RandomVerticalFlip(1),
    V.RandomAffine(10, (0.1, 0.1), (0.7, 0.8), (20, 30), "bilinear"),
    V.RandomRotation((20, 30), "bilinear"),
    V.ScaleJitter((120, 120), (0.5, 0.8)),
    V.RandomShortestSize([90, 100]),
    V.ColorJitter(0.3, 0.3, 0.5, (0.2, 0.3)),
    V.RandomGrayscale(1),
    V.GaussianBlur(15, 3),
    V.RandomSolarize(150, 1),
    V.RandAugment(3, 15),
    V.TrivialAugmentWide(),
    V.RandomErasing(1, (0.1, 0.2)),
]


def house() -> Image.Image:
    sky = np.linspace((70, 130, 220), (215, 230, 250), 3 * HEIGHT).astype(np.uint8)
    image = Image.fromarray(sky[:, None].repeat(3 * WIDTH, axis=1))
    draw = ImageDraw.Draw(image)
    draw.ellipse((370, 25, 450, 105), "gold")
    draw.rectangle((0, 270, 480, 360), "forestgreen")
    draw.rectangle((110, 170, 290, 305), "wheat")
    draw.polygon([(85, 170), (200, 80), (315, 170)], "firebrick")
    draw.rectangle((135, 220, 180, 305), "saddlebrown")
    draw.rectangle((215, 200, 265, 250), "steelblue", "white", 6)
    return image.resize((WIDTH, HEIGHT), Image.Resampling.LANCZOS)


def main() -> None:
    views = {"The original": [], **{type(op).__name__: [op] for op in OPERATIONS}}
    tiles = V.transform([house()], views, layout="HWC")[0]
    across, down = WIDTH + GAP, HEIGHT + CAPTION + GAP
    sheet = Image.new("RGB", (COLUMNS * across + GAP, -(-len(tiles) // COLUMNS) * down), "white")
    for number, (name, tile) in enumerate(tiles.items()):
        left, top = number % COLUMNS * across + GAP, number // COLUMNS * down
        ImageDraw.Draw(sheet).text((left, top + 2), name, "black", font_size=14)
        sheet.paste(Image.fromarray(tile), (left, top + CAPTION))
    sheet.save(sys.argv[1], optimize=True)


if __name__ == "__main__":
    main()
