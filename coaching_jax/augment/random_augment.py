"""RandomAugment (Appendix C.2): a few operations for each image, each drawn at random and applied by chance."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from coaching_jax.augment import geometry
from coaching_jax.augment.operations import COLOUR, GEOMETRIC
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.import_paths import is_import_path
from coaching_jax.support.own_functions import blaming, own_function

# The sets of Table 3. A seed's draws depend on their order.
_SVHN: tuple[str, ...] = ("auto_contrast", "brightness", "color", "contrast", "equalize", "invert", "sharpness")
_SVHN += ("posterize", "solarize", "shear_x", "shear_y", "translate_y")
_SETS = {"all": (*_SVHN, "sample_pairing", "rotate", "translate_x"), "svhn": _SVHN, "none": ()}
_FIRST_ONLY = {"auto_contrast", "brightness", "invert"}  # applied twice in a row, they can erase the image


def entries_of(ops: str) -> list[str]:
    """Splits `augment.ops` at its commas, but not at those between an import path's arguments."""
    entries: list[str] = []
    for part in ops.split(","):
        if entries and entries[-1].count("(") > entries[-1].count(")"):
            entries[-1] += "," + part
        else:
            entries.append(part)
    return [entry.strip() for entry in entries]


def operation_names(ops: str) -> tuple[str, ...]:
    """Expands `augment.ops`, a comma-separated list of sets, single operations and import paths."""
    known = {**_SETS, **{name: (name,) for name in (*COLOUR, *GEOMETRIC)}}
    names: list[str] = []
    for entry in entries_of(ops):
        if is_import_path(entry):
            own_function(entry, "image", "level", "key")
        elif entry not in known:
            raise unknown("operation in augment.ops", entry, known)
        names += known.get(entry, (entry,))
    return tuple(dict.fromkeys(names))


def own_operation(name: str, image: jax.Array, level: jax.Array, key: jax.Array) -> jax.Array:
    """Applies the user's operation, and rounds its result to the whole numbers that the next operation expects."""
    with blaming(name):
        result = jnp.asarray(own_function(name, "image", "level", "key")(image, jnp.minimum(level, 1), key))
    if result.shape != image.shape:
        raise UserError(f"{name} must keep an image's shape, and turns {image.shape} into {result.shape}.")
    return jnp.clip(jnp.round(result.astype(image.dtype)), 0, 255)


@dataclasses.dataclass(frozen=True)
class RandomAugment:
    names: tuple[str, ...]
    num_ops: int
    prob: float
    min_magnitude: int
    magnitude: int

    def __call__(self, images: jax.Array, key: jax.Array, fill: jax.Array | float) -> jax.Array:
        """Augments a batch of whole numbers from 0 to 255: colour and own operations in their order, then one warp."""
        if not self.names or not self.num_ops:
            return images
        choices, levels, draws = self.draw(key, len(images))
        if any(name not in GEOMETRIC for name in self.names):
            keys = None
            if any(map(is_import_path, self.names)):
                keys = jax.random.split(jax.random.fold_in(key, 4), choices.shape)  # `draw` has taken the keys 0 to 3
            examples = (images, jnp.roll(images, 1, axis=0), choices, levels, keys)
            # Under vmap a switch computes every branch. That suits an accelerator; a CPU is faster image by image.
            images = jax.lax.platform_dependent(
                examples,
                cpu=functools.partial(jax.lax.map, self.recolour),
                default=jax.vmap(functools.partial(self.recolour, unroll=True)),
            )
        if any(name in GEOMETRIC for name in self.names):
            matrices = jax.vmap(functools.partial(self._matrix, side=images.shape[1]))(choices, levels, draws)
            images = jax.vmap(geometry.warp, in_axes=(0, 0, None))(images, matrices, fill)
        return images

    def draw(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns, for each image and slot: an index into `names` (`len(names)` for none), a level and five draws."""
        choice_key, apply_key, level_key, draw_key = jax.random.split(key, 4)
        shape = (count, self.num_ops)
        repeatable = [name not in _FIRST_ONLY for name in self.names]
        allowed = jnp.array([[True] * len(self.names)] + [repeatable] * (self.num_ops - 1))
        choices = jax.random.categorical(choice_key, jnp.where(allowed, 0.0, -jnp.inf), shape=shape)
        applied = jax.random.bernoulli(apply_key, self.prob, shape) & allowed.any(axis=1)
        levels = jax.random.randint(level_key, shape, self.min_magnitude, self.magnitude + 1).astype(jnp.float32) / 10
        draws = jax.random.uniform(draw_key, (*shape, 5), jnp.float32, -1, 1)
        return jnp.where(applied, choices, len(self.names)), levels, draws

    def recolour(self, example: tuple[Any, ...], unroll: bool = False) -> jax.Array:
        """Applies all but the warp to one image. `example` is the image, a partner, its rows of `draw`, and keys."""
        image, partner, choices, levels, keys = example
        used = [name for name in self.names if name not in GEOMETRIC]

        def operate(name: str, image: jax.Array, level: jax.Array, key: jax.Array) -> jax.Array:
            return COLOUR[name](image, level, partner) if name in COLOUR else own_operation(name, image, level, key)

        branches: list[Any] = [*(functools.partial(operate, name) for name in used), lambda image, level, key: image]

        def apply(image: jax.Array, slot: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            choice, level, key = slot
            return jax.lax.switch(self._branch(choice, used), branches, image, level, key), None

        return jax.lax.scan(apply, image, (choices, levels, keys), unroll=unroll)[0]

    def _matrix(self, choices: jax.Array, levels: jax.Array, draws: jax.Array, side: int) -> jax.Array:
        used = [name for name in self.names if name in GEOMETRIC]

        def one(choice: jax.Array, level: jax.Array, draws: jax.Array) -> jax.Array:
            options = [GEOMETRIC[name](level, draws, side) for name in used]
            return jax.lax.select_n(self._branch(choice, used), *options, jnp.eye(3, dtype=jnp.float32))

        return functools.reduce(geometry.compose, jax.vmap(one)(choices, levels, draws))

    def _branch(self, choice: jax.Array, used: list[str]) -> jax.Array:
        """Returns the index of the chosen operation in `used`, or `len(used)` if it is not there."""
        matches = [choice == self.names.index(name) for name in used]
        return jnp.select(matches, list(range(len(used))), len(used)).astype(jnp.int32)
