"""The files that a fit adds to a run's directory, and the check that a directory belongs to this fit."""

import logging
from typing import Any

from coaching_jax.data import manifest
from coaching_jax.data.listing import Images
from coaching_jax.experiment import findings
from coaching_jax.experiment.configuration import settings_of_record
from coaching_jax.support.errors import UserError
from coaching_jax.training.loading import load_model
from coaching_jax.training.run_directory import FIT_RUN, RunDirectory
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3  # docs/fit.md says how the earlier versions differ
PREDICTIONS = "predictions.csv"
SUSPECTS = "suspect_labels.csv"
# The runs of a fit that trains whole networks.
COACHING = FIT_RUN
FINETUNE = "finetune"
LABELS_ONLY = "labels_only"
_FINGERPRINTED = {
    "teacher": "teacher's weights",
    "images": "images or labels",
    "backbone": "backbone's weights",
    "siglip": "quality or SigLIP's weights",
    "texts": "classes' descriptions",
    "parent": "weights of the fit that --from names",
}
MOVABLE_KEYS = ("data.unlabeled", "data.test", "student.init", "teacher.init")  # their content is compared instead


def fit_record(images: Images, fingerprints: dict[str, str], **more: Any) -> dict[str, Any]:
    """Returns the entry `fit` of config.json."""
    return {"format_version": FORMAT_VERSION, **images.to_record(), **more, "fingerprints": fingerprints}


def is_finished(run: RunDirectory, settings: Settings, fingerprints: dict[str, str]) -> bool:
    """Also refuses a directory that holds anything but this fit, and a finished fit whose model is damaged."""
    _check_is_this_fit(run, settings, fingerprints)
    if not run.results.exists():
        return False
    load_model(str(run.path))
    logger.info("%s is finished already.", run.path)
    return True


def _check_is_this_fit(run: RunDirectory, settings: Settings, fingerprints: dict[str, str]) -> None:
    if not run.exists():
        for name in (PREDICTIONS, SUSPECTS, findings.FILE, manifest.FILE, COACHING, FINETUNE, LABELS_ONLY):
            if (run.path / name).exists():
                raise UserError(f"{run.path} holds {name}, which a fit would overwrite. Use another --workdir.")
        return
    record = run.read_record()
    if "fit" not in record:
        raise UserError(f"{run.path} holds a run that is not a fit. Use another --workdir.")
    if record["fit"].get("format_version", 1) > FORMAT_VERSION:
        raise UserError(f"{run.path} holds a fit of a later format than {FORMAT_VERSION}. Upgrade coaching-jax.")
    settings.check_resumes(settings_of_record(record, run.config), run.path, MOVABLE_KEYS)
    stored = record["fit"]["fingerprints"]
    if stored != fingerprints:
        changed = next(words for name, words in _FINGERPRINTED.items() if stored.get(name) != fingerprints.get(name))
        raise UserError(
            f"The {changed} have changed since the fit in {run.path}, whose files are left as they are. "
            "Use a new --workdir. Features that are cached will be used again."
        )
