"""The weak and the strong view with Pillow, in a DataLoader."""

import os
import random
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch.utils.data import DataLoader, Dataset, RandomSampler

GRAY = (128, 128, 128)


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=GRAY)


def _enhancer(kind: type) -> Callable[..., Image.Image]:
    return lambda image, level, partner: kind(image).enhance(0.1 + 1.8 * abs(level))


# Each takes the image, a level from -1 to 1, and another image.
OPERATIONS: list[Callable[..., Image.Image]] = [
    *map(_enhancer, (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness)),
    lambda image, level, partner: ImageOps.autocontrast(image),
    lambda image, level, partner: ImageOps.equalize(image),
    lambda image, level, partner: ImageOps.invert(image),
    lambda image, level, partner: ImageOps.posterize(image, 8 - round(4 * abs(level))),
    lambda image, level, partner: ImageOps.solarize(image, 256 * (1 - abs(level))),
    lambda image, level, partner: Image.blend(image, Image.fromarray(partner), 0.4 * abs(level)),
    lambda image, level, partner: image.rotate(30 * level, Image.Resampling.BILINEAR, fillcolor=GRAY),
    lambda image, level, partner: _affine(image, 1, 0.3 * level, 0, 0, 1, 0),
    lambda image, level, partner: _affine(image, 1, 0, 0, 0.3 * level, 1, 0),
    lambda image, level, partner: _affine(image, 1, 0, round(10 * level), 0, 1, 0),
    lambda image, level, partner: _affine(image, 1, 0, 0, 0, 1, round(10 * level)),
]


class Views(Dataset):
    """One row of a step: a labeled image with its label, and two views of an unlabeled one, as uint8."""

    def __init__(self, pool: np.ndarray, labeled: np.ndarray, labels: np.ndarray) -> None:
        self.padded = np.pad(pool, ((0, 0), (4, 4), (4, 4), (0, 0)), "reflect")
        self.pool, self.labeled, self.labels = pool, labeled, labels

    def __len__(self) -> int:
        return len(self.pool)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int, np.ndarray, np.ndarray]:
        chosen = random.randrange(len(self.labeled))
        strong = Image.fromarray(self.weak(index))
        for operation in random.choices(OPERATIONS, k=2):
            if random.random() < 0.5:
                strong = operation(strong, random.choice((-1, 1)) * random.randint(1, 10) / 10, self.pool[index - 1])
        return self.weak(self.labeled[chosen]), int(self.labels[chosen]), self.weak(index), np.array(strong)

    def weak(self, index: int) -> np.ndarray:
        side, top, left = self.pool.shape[1], random.randint(0, 8), random.randint(0, 8)
        return self.padded[index, top : top + side, left : left + side][:, :: random.choice((-1, 1))].copy()


def make_loader(views: Views, batch_size: int) -> DataLoader:
    sampler = RandomSampler(views, replacement=True, num_samples=2**40)
    workers = min(8, max(1, (os.cpu_count() or 1) // 2))
    pin = torch.cuda.is_available()
    return DataLoader(
        views, batch_size, sampler=sampler, num_workers=workers, pin_memory=pin, multiprocessing_context="fork"
    )
