"""Shards as a collection of images, any of which can be read by its index."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from coaching_jax.data.collection import NO_LABEL, Collection, no_labels
from coaching_jax.data.location import Location
from coaching_jax.data.shards.index import Shard, load_index
from coaching_jax.data.shards.ranges import Range, fetch
from coaching_jax.support.errors import UserError

_LONGEST_GAP = 2**16  # bytes between two images that are still fetched in one request


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shards(Collection):
    # One request fetches this many neighbouring records. A request for each image would be too many for a bucket.
    run_length = 8
    may_be_deep = False

    folder: Location
    shards: Sequence[Shard]
    index: np.ndarray  # a row for each position

    def read(self, indices: Sequence[int]) -> list[bytes]:
        rows = self.index[self.positions(indices)]
        shards = rows["shard"].tolist()
        starts = rows["offset"].tolist()
        stops = (rows["offset"] + rows["length"]).tolist()
        runs = _runs_of_neighbours(shards, starts, stops)
        ranges = [Range(self.shards[shards[run[0]]].name, starts[run[0]], stops[run[-1]]) for run in runs]

        images = []
        for run, part, block in zip(runs, ranges, fetch(self.folder, ranges), strict=True):
            if len(block) != part.stop - part.start:
                raise UserError(f"The shard of {self.name(indices[run[0]])} has been cut since it was indexed.")
            images += [block[starts[row] - part.start : stops[row] - part.start] for row in run]
        return images

    def is_upright(self, content: bytes) -> bool:
        return True

    def name(self, index: int) -> str:
        (row,) = self.index[self.positions([index])]
        return f"{self.folder.join(self.shards[row['shard']].name)} at byte {row['offset']}"


def _runs_of_neighbours(shards: list[int], starts: list[int], stops: list[int]) -> list[range]:
    """Divides the rows wherever an image does not closely follow the one before."""

    def follows(row: int) -> bool:
        gap = starts[row] - stops[row - 1]
        return shards[row] == shards[row - 1] and 0 <= gap < _LONGEST_GAP

    firsts = [row for row in range(len(shards)) if row == 0 or not follows(row)]
    return [range(first, stop) for first, stop in itertools.pairwise([*firsts, len(shards)])]


def open_shards(
    folder: Location, shards: Sequence[Shard], classes: tuple[str, ...] = (), first_label: int = 0
) -> Shards:
    """Indexes the shards. Without `classes`, the images are unlabeled whatever the records hold."""
    for shard in shards:
        if not shard.size and shard.records != 0:
            raise UserError(f"The shard {folder.join(shard.name)} is empty.")
    index = load_index(folder, shards)
    unlabeled = Shards(classes=(), labels=no_labels(len(index)), folder=folder, shards=shards, index=index)
    if not classes:
        return unlabeled

    _refuse_stray_label(unlabeled, first_label, len(classes))
    labels = np.where(index["label"] == NO_LABEL, NO_LABEL, index["label"] - first_label).astype(np.int32)
    if (index["number"] >= 0).all():  # TFDS shuffles as it writes; the ids give the original order back
        order = np.argsort(index["number"], kind="stable")
        return dataclasses.replace(unlabeled, classes=classes, labels=labels[order], index=index[order])
    ends = np.cumsum(np.bincount(index["shard"], minlength=len(shards)))
    return dataclasses.replace(unlabeled, classes=classes, labels=labels, shard_ends=ends)


def _refuse_stray_label(shards: Shards, first_label: int, num_classes: int) -> None:
    stored = shards.index["label"]
    last_label = first_label + num_classes - 1
    strays = np.flatnonzero((stored != NO_LABEL) & ((stored < first_label) | (stored > last_label)))
    if not len(strays):
        return
    stray = strays[0]
    raise UserError(
        f"{shards.name(stray)} has the label {stored[stray]}, and these {num_classes} classes run from {first_label} "
        f"to {last_label}. Shards that do not record their classes take data.num_classes."
    )
