"""How good the model is, beside its baseline, and how sure that is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

_WIDEST_USEFUL_INTERVAL = 0.3
_SIGNIFICANT = 0.05
_Z = 1.959964  # 95%
_NAMED_CLASSES = 5


def verdict(
    ours: np.ndarray,
    theirs: np.ndarray,
    scored_on: str,
    baseline: str,
    unscored: Sequence[str] = (),
    method: str = "Coaching",
) -> dict[str, Any]:
    """`ours` and `theirs` say of each scored image whether the model, and the baseline, got it right."""
    if not len(ours):
        text = "Too few labels to tell how accurate the model is. Label a second image of each class, or give --test."
        return {"examples": 0, "text": text}
    p_value = sign_test(ours, theirs)
    lines = [f"Accuracy on {len(ours):,} {scored_on}, with 95% intervals:"]
    for name, right in ((method, ours), (baseline[0].upper() + baseline[1:], theirs)):
        low, high = wilson_interval(right)
        lines.append(f"  {name:<{len(baseline)}}  {right.mean():6.1%}  ({low:.1%} to {high:.1%})")
    lines.append(_conclusion(ours, theirs, p_value, method))
    if unscored:
        names = ", ".join(map(repr, unscored[:_NAMED_CLASSES])) + (", ..." if unscored[_NAMED_CLASSES:] else "")
        lines.append(f"This says nothing of {len(unscored)} of the classes, which had no image to score: {names}.")
    return {
        "examples": len(ours),
        "scored_on": scored_on,
        "top1": float(ours.mean()),
        "interval": wilson_interval(ours),
        "baseline": baseline,
        "baseline_top1": float(theirs.mean()),
        "baseline_interval": wilson_interval(theirs),
        "p_value": p_value,
        "text": "\n".join(lines),
    }


def sign_test(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Two-sided, on the images where the two disagree."""
    wins = int(np.sum(ours & ~theirs))
    losses = int(np.sum(theirs & ~ours))
    return min(1.0, 2 * float(scipy.special.bdtr(min(wins, losses), wins + losses, 0.5)))


def wilson_interval(right: np.ndarray) -> list[float]:
    share = float(right.mean())
    added = _Z**2 / len(right)
    centre = (share + added / 2) / (1 + added)
    half = (added * share * (1 - share) + added**2 / 4) ** 0.5 / (1 + added)
    return [max(0.0, centre - half), min(1.0, centre + half)]


def _conclusion(ours: np.ndarray, theirs: np.ndarray, p_value: float, method: str) -> str:
    gain = 100 * (ours.mean() - theirs.mean())
    if p_value < _SIGNIFICANT:
        return f"{method} is {'better' if gain > 0 else 'worse'}, by {abs(gain):.1f} points (p = {p_value:.1g})."
    low, high = wilson_interval(ours)
    if high - low > _WIDEST_USEFUL_INTERVAL:
        return "Too few labels to tell: the intervals are wide. Label more images, or give a larger --test."
    return f"These images cannot tell the two apart ({gain:+.1f} points, p = {p_value:.2f})."
