"""Tells true labels from the placeholders that a competition gives its test images."""

from collections.abc import Container

import numpy as np

from coaching_jax.data.collection import Collection
from coaching_jax.support.errors import UserError

_FEWEST_PLACEHOLDERS = 3  # fewer images may well have one label by chance


def has_true_labels(part: Collection, training_classes: Container[str]) -> bool:
    """Returns False for images with no labels, one label for all, or one folder such as `unknown`."""
    present = part.classes_present()
    if len(present) != 1:
        return bool(present)
    return present[0] in training_classes and not _has_one_label_for_all(part)


def without_placeholders(part: Collection) -> Collection:
    """Returns images that have no true labels as unlabeled ones."""
    warnings = [
        f"Every label of {part.origin} is {name!r}, so it is taken for unlabeled." for name in part.classes_present()
    ]
    return part.without_labels().with_warnings(*warnings)


def refuse_placeholders(part: Collection) -> None:
    """Refuses a part that the user chose to score on. A name for all images is believed only in Python's lists."""
    present = part.classes_present()
    if not present:
        raise UserError(" ".join([f"No image in {part.origin} has a label to be scored against.", *part.warnings]))
    if _has_one_label_for_all(part) and (present[0].isdecimal() or part.labeled_by):
        raise UserError(
            f"Every label of {part.origin} is {present[0]!r}, which looks like a placeholder. Give those images as "
            "unlabeled ones. If they are all of that class, give them in a class folder."
        )


def _has_one_label_for_all(part: Collection) -> bool:
    counts = part.class_counts()
    return not part.has_checked_labels and np.count_nonzero(counts) == 1 and counts.sum() >= _FEWEST_PLACEHOLDERS
