"""The earlier fit that `--from` names. It is only ever read."""

import dataclasses
from typing import Any, Self

import numpy as np
from etils import epath

from coaching_jax.data import listing
from coaching_jax.data.manifest import UNKNOWN_DIGEST, Manifest
from coaching_jax.data.settings import Columns
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike, absolute, past_links


@dataclasses.dataclass(frozen=True)
class Parent:
    path: str
    record: dict[str, Any]  # its config.json
    images: Manifest

    @classmethod
    def open(cls, path: PathLike, workdir: PathLike, has_test: bool) -> Self:
        """`has_test` says that the new fit is given test images of its own."""
        if not str(path) or not str(workdir):
            raise UserError("--from and --workdir must be paths, not ''.")
        directory = absolute(path)
        record = listing.fit_record(directory)
        if record is None:
            raise UserError(f"--from takes the --workdir of an earlier fit, and {directory} holds no fit.")
        if "teacher" in record["fit"]:
            raise UserError(f"{directory} is a distilled student. Give --from its teacher, {record['fit']['teacher']}.")
        if not (epath.Path(directory) / "results.json").exists():
            raise UserError(f"The fit in {directory} has not finished. Run its command again.")
        if f"{absolute(workdir)}/".startswith(f"{directory}/"):
            raise UserError(f"--from leaves {directory} as it is. Use a --workdir outside it.")
        images = Manifest.read(directory)
        if images is None:
            from coaching_jax.apps.fit.earlier_releases import recovered_manifest  # it imports JAX

            images = recovered_manifest(directory, record, has_test)
        return cls(directory, record, images)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.record["split"]["classes"])

    @property
    def predictions(self) -> str:
        """Its file for review, which repeats its labels."""
        return f"{self.path}/predictions.csv"

    @property
    def columns(self) -> Columns:
        return listing.stored_columns(self.record)

    @property
    def quality(self) -> str:
        return self.record["fit"].get("quality", "fast")

    @property
    def siglip(self) -> str | None:
        """A fit records the checksums of its public models, and SigLIP's is the last."""
        public = [name for name, version in self.record["versions"].items() if version.startswith("sha256:")]
        return public[-1] if self.quality == "best" else None

    @property
    def descriptions(self) -> dict[str, str]:
        """The texts that its classes were read as. It has none if it made no use of their names."""
        return dict(zip(self.classes, self.record["fit"].get("texts", ()), strict=False))

    def has_learned(self, table: ImageTable, rows: np.ndarray) -> np.ndarray:
        """Returns a mask of the `rows` that it may have learned from, with a label or without.

        A file in the place of such an image counts too, since it may be the same picture, saved again.
        """
        learned = [entry for entry in self.images.entries if entry.role != Role.TEST]
        digests = {entry.digest for entry in learned}
        if UNKNOWN_DIGEST in digests:  # that image may be any of these
            return np.ones(len(rows), bool)
        files = {past_links(path) for entry in learned for path in self.images.places(entry.path)}

        def has_place(path: str) -> bool:
            return path not in table.embedded and past_links(path) in files

        return np.array([table.digests[row].hex() in digests or has_place(table.paths[row]) for row in rows], bool)
