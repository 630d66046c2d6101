"""Small data sets and training states, made on the spot."""

import dataclasses
import io

import jax
import numpy as np
from PIL import Image

from coaching_jax.core.batch import RawBatch
from coaching_jax.data.collection import numbered
from coaching_jax.data.source import Summary
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.step import Recipe, is_finite, make_step

COLOURS = {"blue": (30, 40, 220), "green": (40, 210, 50), "red": (220, 40, 30)}


def photo(seed=0, size=(48, 48)):
    """Smooth, with every channel different."""
    coarse = np.random.default_rng(seed).integers(20, 230, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def tinted(colour, seed, size=(24, 20)):
    return Image.blend(Image.new("RGB", size, colour), photo(seed, size), 0.2)


def encoded(image, format="JPEG", **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def write_classes(root, count, seed=0):
    for number, (name, colour) in enumerate(COLOURS.items()):
        (root / name).mkdir(parents=True)
        for index in range(count):
            tinted(colour, seed + 1000 * number + index).save(root / name / f"{index:03d}.jpg")
    return root


def write_data_set(root, train=12, test=3):
    write_classes(root / "train", train)
    write_classes(root / "test", test, seed=500)
    return root


def builder_of(settings, classes=3, channels=3):
    data = Summary(list(numbered(classes)), channels, labeled=10, unlabeled=10)
    return StateBuilder(settings, data, make_mesh())


def first_state(builder, seed=0):
    """Random weights made in NumPy, which saves compiling the initialisers."""
    random = np.random.default_rng(seed)

    def fill(path, shape):
        name = path[-1].key
        if name in ("kernel", "whitening"):
            return random.normal(0, np.prod(shape.shape[:-1]) ** -0.5, shape.shape).astype(np.float32)
        return np.full(shape.shape, name in ("scale", "var", "pixel_std"), np.float32)

    shapes = jax.eval_shape(builder.random_weights)
    return jax.jit(builder.make_state)(jax.tree.map_with_path(fill, shapes))


def raw_batch(settings, classes=3, channels=3, seed=0):
    random, size = np.random.default_rng(seed), settings.data.image_size
    labeled, unlabeled = (
        random.integers(0, 256, (count, size, size, channels), np.uint8) for count in settings.batch_sizes.values()
    )
    labels = np.arange(len(labeled), dtype=np.int32) % classes
    return RawBatch(labeled, labels, unlabeled, np.arange(len(unlabeled), dtype=np.int32))


def _as_it_is(resident, fed):
    return fed


def shipped_step(settings):
    """The step that `train` compiles, as `(state, raw batch, seed) -> (state, metrics)`. It leaves `state` whole."""
    one_at_a_time = dataclasses.replace(settings, steps_per_call=1)
    recipe = Recipe(settings.method, settings.augment).as_arrays()

    step = None

    def take(state, raw, seed=0):
        nonlocal step
        step = step or make_step(one_at_a_time, state, _as_it_is, make_mesh())
        fed = jax.tree.map(lambda array: array[None], raw)
        key = np.array([0, seed], np.uint32)
        state, measured = step(jax.tree.map(np.array, state), recipe, key, None, fed, np.int32(1))
        return state, measured.averages.totals()

    return take


def take_all(trainer, state):
    """Takes every step, and logs, scores and saves nothing."""
    with trainer.calls() as calls:
        for call in calls:
            state, _ = trainer.take(state, call)
    assert is_finite(state)
    return state


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
