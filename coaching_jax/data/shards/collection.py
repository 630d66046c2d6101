"""Shards as a collection of images, any of which can be read by its index."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from coaching_jax.data.collection import NO_LABEL, Encoded
from coaching_jax.data.shards.index import Folder, Shard, load_index
from coaching_jax.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shards(Encoded):
    # One request fetches this many neighbouring records. A request for each image would be too many for a bucket.
    run_length = 8
    upright = True

    folder: Folder
    shards: Sequence[Shard]
    index: np.ndarray

    def read(self, indices: Sequence[int]) -> list[bytes]:
        rows = self.index[np.asarray(indices)]
        shard, start = rows["shard"].tolist(), rows["offset"].tolist()
        end = (rows["offset"] + rows["length"]).tolist()
        follows = [i and shard[i] == shard[i - 1] and 0 <= start[i] - end[i - 1] < 2**16 for i in range(len(rows))]
        firsts = [i for i, follower in enumerate(follows) if not follower]
        runs = [range(first, stop) for first, stop in zip(firsts, [*firsts[1:], len(rows)], strict=True)]
        blocks = self.folder.system.cat_ranges(
            [self.folder.path(self.shards[shard[run[0]]].name) for run in runs],
            [start[run[0]] for run in runs],
            [end[run[-1]] for run in runs],
        )
        images = []
        for run, block in zip(runs, blocks, strict=True):
            if isinstance(block, Exception):
                raise block
            if len(block) != end[run[-1]] - start[run[0]]:
                raise UserError(f"The shard of {self.name(indices[run[0]])} has been cut since it was indexed.")
            images += [block[start[i] - start[run[0]] : end[i] - start[run[0]]] for i in run]
        return images

    def name(self, index: int) -> str:
        row = self.index[index]
        return f"{self.folder.path(self.shards[row['shard']].name)} at byte {row['offset']}"


def open_shards(folder: Folder, shards: Sequence[Shard], classes: tuple[str, ...] = (), first_label: int = 0) -> Shards:
    """Without `classes`, the images are unlabeled whatever the records hold."""
    for shard in shards:
        if not shard.size and shard.records != 0:
            raise UserError(f"The shard {folder.path(shard.name)} is empty.")
    index = load_index(folder, shards)
    unlabeled = Shards(
        origin=folder.url,
        classes=(),
        labels=np.broadcast_to(np.int32(NO_LABEL), len(index)),
        folder=folder,
        shards=shards,
        index=index,
    )
    if not classes:
        return unlabeled
    labels = index["label"] - first_label
    for stray in np.flatnonzero((labels < 0) | (labels >= len(classes)))[:1]:
        found = "no label" if index["label"][stray] == NO_LABEL else f"the label {index['label'][stray]}"
        raise UserError(
            f"{unlabeled.name(stray)} has {found}, and these {len(classes)} classes run from {first_label} to "
            f"{first_label + len(classes) - 1}. Shards that do not record their classes take data.num_classes."
        )
    if (index["number"] >= 0).all():  # TFDS shuffles as it writes; the ids give the original order back
        order = np.argsort(index["number"], kind="stable")
        return dataclasses.replace(
            unlabeled, classes=classes, labels=labels[order].astype(np.int32), index=index[order]
        )
    ends = np.cumsum(np.bincount(index["shard"], minlength=len(shards)))
    return dataclasses.replace(unlabeled, classes=classes, labels=labels.astype(np.int32), shard_ends=ends)
