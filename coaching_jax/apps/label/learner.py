"""The learner's process: it encodes the images a few at a time, learns from the newest labels, and fits at the end.

It is a process of its own, at a low priority, so that neither its imports nor its work hold up the page.
"""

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
from coaching_jax.apps.label import advising
from coaching_jax.apps.label.messages import Advice, Failed, Finish, Finished, Snapshot
from coaching_jax.apps.label.opening import Opening
from coaching_jax.data import copies
from coaching_jax.data.collection import DamageCount
from coaching_jax.data.table import ImageTable
from coaching_jax.experiment.preparing import prepare_process
from coaching_jax.support.errors import Diverged, UserError

_AT_A_TIME = 32
_GROWTH = 1.5  # of the encoded images, after which it advises again with no new label


class Learner:
    def __init__(self, opening: Opening, table: ImageTable, order: list[int], server: Connection) -> None:
        """`order` is the one to encode the images in."""
        prepare_process()
        self._opening = opening
        self._table = table
        self._server = server
        self._encoder = fitting.fast_encoder(opening.overrides).with_depth(table.depth)
        self._recipe = head_settings(fit_settings(opening.overrides))
        self._waiting = dict.fromkeys(order)
        self._features = np.zeros((len(table), self._encoder.model.width), np.float32)
        self._encoded: list[int] = []
        self._damage = DamageCount(table.origin, len(table), stops=False)
        self._passed_over: set[int] = set()
        self._first_with: dict[bytes, int] = {}
        self._thumbnails: dict[int, np.ndarray] = {}
        self._advice = Advice()

    def run(self, reserved: frozenset[int]) -> None:
        """Until the server has gone."""
        snapshot = self._server.recv()
        advised = None
        encoded_then = 0
        while True:
            while self._server.poll(0 if self._waiting or snapshot != advised else None):
                message = self._server.recv()
                if isinstance(message, Finish):
                    self._server.send(self._fit(message.workdir))
                else:
                    snapshot = message
            self._encode([image for image in snapshot.labels if image in self._waiting])
            started = time.monotonic()
            has_grown = len(self._encoded) > _GROWTH * encoded_then
            if snapshot != advised or has_grown:
                self._advise(snapshot, reserved)
                advised = snapshot
                encoded_then = len(self._encoded)
            # However fast the labels come, the features get half of the time.
            until = 2 * time.monotonic() - started
            while self._waiting:
                self._encode(list(itertools.islice(self._waiting, _AT_A_TIME)))
                self._send(self._advice)
                if time.monotonic() > until:
                    break
            if not self._waiting and len(self._encoded) > encoded_then:
                advised = None

    def _encode(self, images: list[int]) -> None:
        if not images:
            return
        new = np.array([image for image in images if self._is_new(image)], np.int64)
        self._features[new], whole = self._encoder.encode(copies.with_digests(self._table.take(new)), self._damage)
        self._encoded += new[whole].tolist()
        self._passed_over |= set(images).difference(new[whole].tolist())
        for image in images:
            del self._waiting[image]

    def _is_new(self, image: int) -> bool:
        """A copy is not asked about. A file that has gone, or is too large, must not end the sitting."""
        try:
            (digest,) = copies.with_digests(self._table.take(np.array([image]))).digests
        except (UserError, OSError) as error:
            self._damage.add(self._table.name(image), error)
            return False
        return self._first_with.setdefault(digest, image) == image

    def _advise(self, snapshot: Snapshot, reserved: frozenset[int]) -> None:
        encoded = np.array(self._encoded, np.int64)
        quick = advising.suggestions(self._features, encoded, snapshot, reserved)
        self._send(dataclasses.replace(self._advice, suggestions=quick.suggestions))
        self._send(
            advising.with_a_model(quick, self._features, encoded, snapshot, self._recipe, self._copies(snapshot))
        )

    def _copies(self, snapshot: Snapshot) -> dict[int, int]:
        """For each labeled image, the first that is the same picture."""
        new = np.array(
            [image for image in snapshot.labels if image not in self._thumbnails and image not in self._passed_over],
            np.int64,
        )
        with contextlib.suppress(OSError):  # a file may have gone since it was encoded
            self._thumbnails.update(self._table.each(lambda image, _: near_copies.thumbnail(image), new, self._damage))
        labeled = [image for image in snapshot.labels if image in self._thumbnails]
        if not labeled:
            return {}
        firsts = near_copies.group_near_copies(np.array([self._thumbnails[image] for image in labeled]))
        return {image: labeled[first] for image, first in zip(labeled, firsts, strict=True)}

    def _send(self, advice: Advice) -> None:
        self._advice = dataclasses.replace(advice, encoded=len(self._encoded), passed_over=frozenset(self._passed_over))
        self._server.send(self._advice)

    def _fit(self, workdir: str) -> Finished | Failed:
        opening = self._opening
        images = listing.Images(opening.labels, opening.folder, None, listing.columns_in(opening.overrides))
        given = listing.Given(images=images, workdir=workdir, overrides=opening.overrides)
        log = logging.getLogger("coaching_jax")
        log.setLevel(logging.INFO)
        try:
            return Finished(workdir, fitting.fit(given, listing.list_inputs(given))["verdict"]["text"])
        except (UserError, OSError, Diverged) as error:
            return Failed(str(error))
        finally:
            log.setLevel(logging.WARNING)
