"""Reads one part of a data set, before any role is assigned."""

from coaching_jax.data.formats import open_dataset
from coaching_jax.data.parts import ReadOptions


def read_part(data, part="train", **options):
    return open_dataset(data, ReadOptions(**options)).find(part).read()
