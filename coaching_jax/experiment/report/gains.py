"""The paper's Figure 3: each arm or run as a bar, with what it gains over the one before."""

from collections.abc import Sequence
from typing import Any

from coaching_jax.experiment.compare.summary import in_points, paired_gain

_BARS = "Bars start at the lowest score."


def of_comparison(comparison: dict[str, Any]) -> dict[str, Any]:
    split = comparison["scored_on"]
    note = (
        f"On {split}, in percent, ± a standard error over paired seeds. {_BARS} The rest of the page is the first seed."
    )
    return {"note": note, "bars": _bars([arm for arm in comparison["arms"] if arm[split]], split)}


def of_runs(results: Sequence[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    """One figure, if there are several runs and one split has a score for all."""
    for split in ("test", "validation"):
        if len(results) > 1 and all(split in result for _, result in results):
            arms = [_as_arm(name, result[split]["top1"], split) for name, result in results]
            return [
                {
                    "note": f"On {split}, in percent. These are single runs: a small gain may be chance. {_BARS}",
                    "bars": _bars(arms, split),
                }
            ]
    return []


def _as_arm(name: str, top1: float, split: str) -> dict[str, Any]:
    score = {"mean": top1, "standard_error": None}
    return {"name": name, split: score, "minus_control": None, "runs": [{"seed": 0, split: top1}]}


def _bars(arms: list[dict[str, Any]], split: str) -> list[dict[str, Any]]:
    means = [arm[split]["mean"] for arm in arms]
    return [
        {
            "name": arm["name"],
            "score": in_points(arm[split]),
            "length": (mean - min(means)) / (max(means) - min(means) or 1),
            "gain": in_points(paired_gain(arm["runs"], above["runs"], split), "+"),
            "feedback": in_points(arm["minus_control"], "+"),
        }
        for arm, mean, above in zip(arms, means, [{"runs": []}, *arms], strict=False)
    ]
