"""A data set too large for the device, or one that is cropped from its originals. The host sends uint8 images."""

import collections
import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from coaching_jax.core.batch import RawBatch
from coaching_jax.data import images
from coaching_jax.data.collection import Collection
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.evaluation_set import evaluation_sets
from coaching_jax.data.roles import Roles
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.source import Summary
from coaching_jax.data.split_file import choose_split
from coaching_jax.data.splits import Split

_SAMPLED_IMAGES = 200
# A bucket takes tens of milliseconds to answer, and a TPU host reads 22 records in one.
_RECORDS_UNDER_WAY = 2048
_MAX_STEPS_UNDER_WAY = 16


class _Drawn(NamedTuple):
    """One step's share of this process: labeled examples, then unlabeled ones."""

    indices: np.ndarray  # into the labeled images or the pool
    num_labeled: int
    seeds: np.ndarray  # for the crops


class _Slice(NamedTuple):
    """The rows of a batch that lie in one collection."""

    collection: Collection
    rows: np.ndarray
    indices: np.ndarray  # into the collection


class Fetched(NamedTuple):
    """What was read for each image of a step."""

    contents: np.ndarray  # its bytes
    upright: np.ndarray  # whether it is known to be stored upright
    seeds: np.ndarray


class StreamedSource:
    resident = None

    def __init__(self, roles: Roles, settings: DataSettings, inception: bool) -> None:
        (train,) = roles.labeled
        parts = choose_split(roles, settings)
        self.summary = Summary.of(roles, parts)
        evaluation = settings.evaluation_framing(train.channels, depth=train.depth)
        self.evaluation_sets = evaluation_sets(roles, parts, evaluation)
        self.withheld_labels = parts.withheld_labels(train)
        self.pool_shares = parts.pool_shares(train, any(map(len, roles.unlabeled)))
        self.listed: tuple[Roles, Split] | None = (roles, parts)
        self._train = train
        self._other_pools = roles.unlabeled
        self._split = parts
        self._framing = settings.training_framing(train.channels, depth=train.depth)
        self._inception = inception
        self._pool_size = self.summary.labeled + self.summary.unlabeled
        pool_origin = f"{train.origin} and {roles.pool_origin}" if roles.unlabeled else train.origin
        self._labeled_damage = DamageCount(train.origin, len(parts.labeled))
        self._pool_damage = DamageCount(pool_origin, self._pool_size)

    def sample(self) -> np.ndarray:
        stride = 1 + len(self._split.pool) // _SAMPLED_IMAGES
        return self._train.decoded(self._framing, self._split.pool[::stride]).pixels

    def feed(self, sampler: Sampler, first_step: int) -> Generator[dict[str, np.ndarray]]:
        from coaching_jax.data.tf.pipeline import Cropper

        cropper = Cropper(self._framing, self._inception and not sampler.in_order)
        batches = cropper.stream(lambda: self.fetch(sampler, first_step))
        for drawn, (pixels, failed) in zip(self._draws(sampler, first_step), batches, strict=False):
            for row in failed:
                stand_in, image = self._whole_image_from(drawn.indices[row], labeled=row < drawn.num_labeled)
                drawn.indices[row] = stand_in
                pixels[row] = cropper.crop(image, drawn.seeds[row])
            yield self._as_fed(drawn, pixels)

    def fetch(self, sampler: Sampler, first_step: int) -> Iterator[Fetched]:
        """Yields the bytes of each step in order. Those of several steps are on their way at once."""
        per_step = (sampler.batch_size + sampler.unlabeled_batch_size) // sampler.processes
        depth = int(np.clip(_RECORDS_UNDER_WAY // per_step, 2, _MAX_STEPS_UNDER_WAY))
        under_way = collections.deque[Future[Fetched]]()
        with ThreadPoolExecutor(depth, thread_name_prefix="fetch") as threads:
            for drawn in self._draws(sampler, first_step):
                under_way.append(threads.submit(self._read, drawn))
                if len(under_way) == depth:
                    yield under_way.popleft().result()

    def counts(self) -> dict[str, int]:
        return {"damaged_images": len(self._labeled_damage.reasons | self._pool_damage.reasons)}

    @staticmethod
    def assemble(resident: Any, fed: Any) -> RawBatch:
        return RawBatch(**fed)

    def _draws(self, sampler: Sampler, first_step: int) -> Iterator[_Drawn]:
        labeled_run = self._train.run_length
        pool_run = max(collection.run_length for collection in (self._train, *self._other_pools))
        draws = sampler.draws(first_step, len(self._split.labeled), self._pool_size, labeled_run, pool_run)
        for step, (labeled, unlabeled) in enumerate(draws, first_step):
            yield _Drawn(np.concatenate([labeled, unlabeled]), len(labeled), sampler.seeds(step))

    def _as_fed(self, drawn: _Drawn, pixels: np.ndarray) -> dict[str, np.ndarray]:
        labeled, unlabeled = np.split(drawn.indices, [drawn.num_labeled])
        fed = {"labeled": pixels[: drawn.num_labeled], "labels": self._train.labels[self._split.labeled[labeled]]}
        if len(unlabeled):
            fed["unlabeled"] = pixels[drawn.num_labeled :]
            fed["unlabeled_index"] = unlabeled.astype(np.int32)
        return fed

    def _locate(self, indices: np.ndarray, num_labeled: int) -> list[_Slice]:
        """Finds the collection of each row. The pool is the training images, and then each unlabeled collection."""
        labeled, unlabeled = np.split(indices, [num_labeled])
        slices = [_Slice(self._train, np.arange(num_labeled), self._split.labeled[labeled])]
        start = len(self._split.pool)
        rows = np.flatnonzero(unlabeled < start)
        slices.append(_Slice(self._train, num_labeled + rows, self._split.pool[unlabeled[rows]]))
        for collection in self._other_pools:
            rows = np.flatnonzero((start <= unlabeled) & (unlabeled < start + len(collection)))
            slices.append(_Slice(collection, num_labeled + rows, unlabeled[rows] - start))
            start += len(collection)
        return [part for part in slices if len(part.rows)]

    def _read(self, drawn: _Drawn) -> Fetched:
        contents = np.empty(len(drawn.indices), object)
        upright = np.empty(len(drawn.indices), bool)
        for collection, rows, indices in self._locate(drawn.indices, drawn.num_labeled):
            read = collection.read(indices.tolist())
            contents[rows] = np.array(read, object)
            upright[rows] = [collection.is_upright(content) for content in read]
        return Fetched(contents, upright, drawn.seeds)

    def _whole_image_from(self, index: int, labeled: bool) -> tuple[int, np.ndarray]:
        """Returns this image or the next whole one. Dropping it would shift the position of every later image."""
        damage = self._labeled_damage if labeled else self._pool_damage
        for later in itertools.count(index):
            candidate = later % damage.total
            (found,) = self._locate(np.array([candidate]), num_labeled=int(labeled))
            (content,) = found.collection.read(found.indices.tolist())
            try:
                return candidate, np.asarray(images.decode(content, self._framing.depth))
            except images.DamagedImage as reason:
                damage.add(found.collection.name(found.indices[0]), reason)
        raise AssertionError("DamageCount stops the search")
