"""The worker encodes the images a few at a time, retrains on the newest labels, and runs the final fit."""

import contextlib
import dataclasses
import itertools
import logging
import time
from multiprocessing.connection import Connection

import numpy as np

from coaching_jax.apps.features import near_copies
from coaching_jax.apps.fit import fitting, listing
from coaching_jax.apps.fit.recipe import fit_settings, head_settings
from coaching_jax.apps.label import active_learning
from coaching_jax.apps.label.arguments import LabelArguments
from coaching_jax.apps.label.query_strategy import QueryStrategy
from coaching_jax.apps.label.worker_process import FitFailed, FitFinished, ModelState, Snapshot, StartFit
from coaching_jax.data import copies
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.listing import Images
from coaching_jax.data.settings import Columns
from coaching_jax.data.table import ImageTable
from coaching_jax.experiment.preparing import prepare_process
from coaching_jax.support.errors import Diverged, UserError

_IMAGES_AT_A_TIME = 32
_GROWTH = 1.5  # when the encoded images have grown by this factor, it retrains even without a new label


class Worker:
    def __init__(
        self, arguments: LabelArguments, table: ImageTable, strategy: QueryStrategy, server: Connection
    ) -> None:
        prepare_process()
        self._arguments = arguments
        self._table = table
        self._server = server
        self._encoder = fitting.fast_encoder(arguments.overrides).with_depth(table.depth)
        self._settings = head_settings(fit_settings(arguments.overrides))
        self._reserved = strategy.reserved
        self._waiting = dict.fromkeys(strategy.others + strategy.draws)  # no draw is suggested, so those come last
        self._features = np.zeros((len(table), self._encoder.model.width), np.float32)
        self._encoded: list[int] = []
        self._damage = DamageCount(table.origin, len(table), stops=False)
        self._unusable: set[int] = set()
        self._first_with_digest: dict[bytes, int] = {}
        self._thumbnails: dict[int, np.ndarray] = {}
        self._state = ModelState()

    def run(self) -> None:
        """Works until the server ends."""
        snapshot = self._server.recv()
        trained_on = None
        num_encoded_then = 0
        while True:
            while self._server.poll(0 if self._waiting or snapshot != trained_on else None):
                message = self._server.recv()
                if isinstance(message, StartFit):
                    self._server.send(self._fit(message.workdir))
                else:
                    snapshot = message
            self._encode([image for image in snapshot.labels if image in self._waiting])
            started = time.monotonic()
            has_grown = len(self._encoded) > _GROWTH * num_encoded_then
            if snapshot != trained_on or has_grown:
                self._retrain(snapshot)
                trained_on = snapshot
                num_encoded_then = len(self._encoded)
            # However fast the labels come, encoding gets half of the time.
            until = 2 * time.monotonic() - started
            while self._waiting:
                self._encode(list(itertools.islice(self._waiting, _IMAGES_AT_A_TIME)))
                self._send(self._state)
                if time.monotonic() > until:
                    break
            if not self._waiting and len(self._encoded) > num_encoded_then:
                trained_on = None

    def _encode(self, images: list[int]) -> None:
        if not images:
            return
        new = np.array([image for image in images if self._is_new(image)], np.int64)
        self._features[new], whole = self._encoder.encode(copies.with_digests(self._table.take(new)), self._damage)
        self._encoded += new[whole].tolist()
        self._unusable |= set(images).difference(new[whole].tolist())
        for image in images:
            del self._waiting[image]

    def _is_new(self, image: int) -> bool:
        """Returns False for a copy, and for a file that is missing or too large, which must not end the session."""
        try:
            (digest,) = copies.with_digests(self._table.take(np.array([image]))).digests
        except (UserError, OSError) as error:
            self._damage.add(self._table.name(image), error)
            return False
        return self._first_with_digest.setdefault(digest, image) == image

    def _retrain(self, snapshot: Snapshot) -> None:
        """Sends new suggestions first, since the model takes longer."""
        encoded = np.array(self._encoded, np.int64)
        suggestions = active_learning.suggest_images(self._features, encoded, snapshot, self._reserved)
        self._send(dataclasses.replace(self._state, suggestions=suggestions))
        copy_of = self._near_copies(snapshot)
        state = active_learning.train_and_predict(self._features, encoded, snapshot, self._settings, copy_of)
        self._send(dataclasses.replace(state, suggestions=suggestions))

    def _near_copies(self, snapshot: Snapshot) -> dict[int, int]:
        """Maps each labeled image to the first of its near copies."""
        new = np.setdiff1d(np.array(list(snapshot.labels), np.int64), [*self._thumbnails, *self._unusable])
        with contextlib.suppress(OSError):  # a file may have gone since it was encoded
            self._thumbnails.update(self._table.each(lambda image, _: near_copies.thumbnail(image), new, self._damage))
        labeled = [image for image in snapshot.labels if image in self._thumbnails]
        if not labeled:
            return {}
        firsts = near_copies.group_near_copies(np.array([self._thumbnails[image] for image in labeled]))
        return {image: labeled[first] for image, first in zip(labeled, firsts, strict=True)}

    def _send(self, state: ModelState) -> None:
        self._state = dataclasses.replace(state, num_encoded=len(self._encoded), unusable=frozenset(self._unusable))
        self._server.send(self._state)

    def _fit(self, workdir: str) -> FitFinished | FitFailed:
        arguments = self._arguments
        images = Images(arguments.labels, arguments.folder, None, Columns.of_overrides(arguments.overrides))
        given = listing.FitArguments(
            images=images, quality=arguments.quality, workdir=workdir, overrides=arguments.overrides
        )
        log = logging.getLogger("coaching_jax")
        log.setLevel(logging.INFO)
        try:
            return FitFinished(workdir, fitting.fit(given, listing.list_inputs(given))["verdict"]["text"])
        except (UserError, OSError, Diverged) as error:
            return FitFailed(str(error))
        finally:
            log.setLevel(logging.WARNING)
