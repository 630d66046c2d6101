"""State with a row for each unlabeled image. Every device and every checkpoint holds all of it."""

import jax
import jax.numpy as jnp

from coaching_jax.core.learner import Tree
from coaching_jax.support.errors import UserError

MAX_NUMBERS = 10**8  # in one table


def check_size(rows: int, num_classes: int, cause: str = "unlabeled images") -> None:
    if rows * num_classes > MAX_NUMBERS:
        raise UserError(
            f"This method keeps a table of {rows:,} {cause} by {num_classes:,} classes, and its limit is "
            f"{MAX_NUMBERS:,} numbers. Use fewer, or another method."
        )


def empty_table(num_unlabeled: int, num_classes: int) -> jax.Array:
    check_size(num_unlabeled, num_classes)
    return jnp.zeros((num_unlabeled, num_classes))


def read_rows(tables: Tree, index: jax.Array) -> Tree:
    return jax.tree.map(lambda table: table[index], tables)


def write_rows(tables: Tree, index: jax.Array, rows: Tree) -> Tree:
    """Of an image that stands twice in a batch, the first row is kept. A scatter would choose as the hardware likes."""
    is_first = jnp.argmax(index[:, None] == index, axis=1) == jnp.arange(len(index))
    return jax.tree.map(
        lambda table, new: table.at[jnp.where(is_first, index, len(table))].set(new, mode="drop"), tables, rows
    )
