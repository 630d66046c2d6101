"""RandomAugment (Appendix C.2): a few operations for each image, each drawn at random and applied by chance."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from coaching_jax.augment import geometry
from coaching_jax.augment.operations import COLOUR, GEOMETRIC
from coaching_jax.support.errors import unknown

# The sets of Table 3. A seed's draws depend on their order.
_SVHN: tuple[str, ...] = ("auto_contrast", "brightness", "color", "contrast", "equalize", "invert", "sharpness")
_SVHN += ("posterize", "solarize", "shear_x", "shear_y", "translate_y")
_SETS = {"all": (*_SVHN, "sample_pairing", "rotate", "translate_x"), "svhn": _SVHN, "none": ()}
_FIRST_ONLY = {"auto_contrast", "brightness", "invert"}  # applied twice in a row, they can erase the image


def operation_names(ops: str) -> tuple[str, ...]:
    """Expands `augment.ops`, a comma-separated list of sets and single operations."""
    known = {**_SETS, **{name: (name,) for name in (*COLOUR, *GEOMETRIC)}}
    names: list[str] = []
    for entry in map(str.strip, ops.split(",")):
        if entry not in known:
            raise unknown("operation in augment.ops", entry, known)
        names += known[entry]
    return tuple(dict.fromkeys(names))


@dataclasses.dataclass(frozen=True)
class RandomAugment:
    names: tuple[str, ...]
    num_ops: int
    prob: float
    min_magnitude: int
    magnitude: int

    def __call__(self, images: jax.Array, key: jax.Array, fill: jax.Array | float) -> jax.Array:
        """Augments a batch of whole numbers from 0 to 255: colour operations in their order, then one warp."""
        if not self.names or not self.num_ops:
            return images
        choices, levels, draws = self.draw(key, len(images))
        if any(name in COLOUR for name in self.names):
            examples = (images, jnp.roll(images, 1, axis=0), choices, levels)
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

    def recolour(self, example: tuple[jax.Array, jax.Array, jax.Array, jax.Array], unroll: bool = False) -> jax.Array:
        """Applies the colour operations to one image. `example` is the image, a partner, and its rows of `draw`."""
        image, partner, choices, levels = example
        used = [name for name in self.names if name in COLOUR]
        branches = [*(COLOUR[name] for name in used), lambda image, level, partner: image]

        def apply(image: jax.Array, slot: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            choice, level = slot
            return jax.lax.switch(self._branch(choice, used), branches, image, level, partner), None

        return jax.lax.scan(apply, image, (choices, levels), unroll=unroll)[0]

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
