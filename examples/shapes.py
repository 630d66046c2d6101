"""Draws a folder of images to try things on: python shapes.py FOLDER"""

import math
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 640
# The distance of each corner from the centre, as a share of the radius.
SHAPES = {"circle": [1] * 60, "square": [1] * 4, "star": [1, 0.42] * 5, "triangle": [1] * 3}

folder = Path(sys.argv[1])
folder.mkdir(parents=True)
random.seed(0)
for number in range(240):
    hue = random.randrange(360)
    image = Image.new("RGB", (SIDE, SIDE), f"hsl({hue}, 35%, 88%)")
    draw = ImageDraw.Draw(image)
    for _ in range(25):  # specks
        centre = (random.uniform(0, SIDE), random.uniform(0, SIDE))
        draw.circle(centre, random.uniform(3, 14), f"hsl({hue}, 30%, 76%)")

    distances = list(SHAPES.values())[number % len(SHAPES)]
    x = SIDE * random.uniform(0.4, 0.6)
    y = SIDE * random.uniform(0.4, 0.6)
    radius = SIDE * random.uniform(0.2, 0.36)
    first_angle = random.uniform(0, math.tau)
    corners = []
    for corner, distance in enumerate(distances):
        angle = first_angle + math.tau * corner / len(distances)
        corners.append((x + radius * distance * math.cos(angle), y + radius * distance * math.sin(angle)))
    draw.polygon(corners, f"hsl({random.randrange(360)}, 60%, 48%)")
    image.resize((480, 480), Image.Resampling.LANCZOS).save(folder / f"{number:03d}.jpg", quality=90)
