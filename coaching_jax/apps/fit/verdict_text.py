"""The verdict in words, from the facts that `verdict` gives."""

from collections.abc import Iterator, Sequence
from typing import Any

_SIGNIFICANT = 0.05
_WIDEST_USEFUL_INTERVAL = 0.3
_MIN_IMAGES_PER_CLASS = 5  # to judge its recall
_GOOD_ACCURACY = 0.95
_GOOD_LOWER_BOUND = 0.9
_MAX_CLASS_SHIFT = 0.2  # the total variation between the class shares of the scored and the unlabeled images
_MAX_RECALLS = 12
_MAX_NAMED = 12
_MAX_WEAK_NAMED = 3

Facts = dict[str, Any]


def in_words(facts: Facts, classes: Sequence[str], method: str, could_be_best: bool, has_names: bool) -> str:
    """`could_be_best` says that --quality=best is worth suggesting, and `has_names` that class names were used."""
    scored = facts.get("classes", {})
    scarce = [name for name in classes if scored.get(name, {"examples": 0})["examples"] < _MIN_IMAGES_PER_CLASS]
    if facts["examples"]:
        lines = [*_scores(facts, method), *_comparison(facts), "", *_recalls(scored), *_class_mix(facts)]
        if scarce:
            lines.append(f"Too few images to judge {len(scarce)} of the classes: {_listed(scarce)}.")
    else:
        lines = ["Too few labels to tell how accurate the model is."]
    if facts.get("only_random"):
        lines.append("Only the images that were drawn at random are scored: the suggested ones are a biased sample.")
    lines += _near_copies(facts["near_copies"])
    if not facts["calibrated"]:
        defaults = "its scale and the names' weight start from defaults" if has_names else "its scale is a default"
        lines.append(f"Confidence is not calibrated, since no unbiased label was held out: {defaults}.")
    return "\n".join([*lines, "", f"Next: {_next_step(facts, scarce, could_be_best)}"])


def _scores(facts: Facts, method: str) -> Iterator[str]:
    yield f"Accuracy on {facts['examples']:,} {facts['scored_on']}, with 95% intervals:"
    rows = {"This model" if method == "coaching" else f"This model, by {method}": (facts["top1"], facts["interval"])}
    if "baseline" in facts:
        name = facts["baseline"]
        rows[name[0].upper() + name[1:]] = (facts["baseline_top1"], facts["baseline_interval"])
    for name, (top1, (low, high)) in rows.items():
        yield f"  {name:<{max(map(len, rows))}}  {top1:6.1%}  ({low:.1%} to {high:.1%})"


def _comparison(facts: Facts) -> Iterator[str]:
    if "baseline" not in facts:
        yield "There is no baseline, since not every class has a label. Such classes are learned from their names."
        return
    gain = 100 * (facts["top1"] - facts["baseline_top1"])
    low, high = facts["interval"]
    if facts["p_value"] < _SIGNIFICANT:
        side = "better" if gain > 0 else "worse"
        yield f"The model is {side} than the labels alone, by {abs(gain):.1f} points (p = {facts['p_value']:.1g})."
    elif high - low > _WIDEST_USEFUL_INTERVAL:
        yield "Too few labels to tell the two apart: the intervals are wide."
    else:
        yield f"These images cannot tell the two apart ({gain:+.1f} points, p = {facts['p_value']:.2f})."
    yield "What each part adds, in points:"
    width = max(map(len, facts["gains"]))
    for part, added in facts["gains"].items():
        certainty = f"p = {added['p_value']:.1g}" if added["p_value"] < _SIGNIFICANT else "within chance"
        yield f"  The {part:<{width}}  {100 * added['top1']:+5.1f}  ({certainty})"


def _recalls(scored: Facts) -> Iterator[str]:
    lowest = sorted(scored, key=lambda name: scored[name]["recall"])[:_MAX_RECALLS]
    are_all = len(lowest) == len(scored)
    yield "Recall:" if are_all else f"Recall, for the lowest {len(lowest)} of {len(scored):,} classes:"
    for name in lowest:
        low, high = scored[name]["interval"]
        recall = f"{scored[name]['recall']:4.0%}  ({low:.0%} to {high:.0%}) of {scored[name]['examples']:,}"
        yield f"  {name:<{max(map(len, lowest))}}  {recall}"


def _class_mix(facts: Facts) -> Iterator[str]:
    shares = {name: scored["examples"] / facts["examples"] for name, scored in facts["classes"].items()}
    most = max(shares, key=shares.__getitem__)
    least = min(shares, key=shares.__getitem__)
    if shares[most] <= 1.5 * shares[least]:
        yield f"The accuracy is for an even mix of {'these classes' if len(shares) > 1 else 'this class'}."
    else:
        ends = f"from {shares[most]:.0%} {most!r} to {shares[least]:.0%} {least!r}"
        yield f"The accuracy is for this mix of classes, {ends}."

    pool = facts["pool_shares"]
    if pool and 1 - sum(min(share, shares.get(name, 0)) for name, share in pool.items()) > _MAX_CLASS_SHIFT:
        largest = max(pool, key=pool.__getitem__)
        yield (
            f"The unlabeled images look like another mix, with {pool[largest]:.0%} {largest!r}. "
            "For them, go by each class's recall."
        )


def _near_copies(groups: list[list[str]]) -> Iterator[str]:
    if groups:
        first, second, *_ = groups[0]
        yield (
            f"{sum(map(len, groups)):,} images are near copies, in {len(groups):,} groups, "
            f"such as {first} and {second}. A group counts once, and a test image that copies a labeled one not at all."
        )


def _next_step(facts: Facts, scarce: list[str], could_be_best: bool) -> str:
    best = " Also try --quality=best, which helps most where labels are few." * could_be_best
    if not facts["examples"]:
        return f"label {_MIN_IMAGES_PER_CLASS} images of each class, or give --test.{best}"
    scored = facts["classes"]
    weak = [name for name in sorted(scored, key=lambda name: scored[name]["recall"]) if scored[name]["recall"] < 0.9]
    if facts["top1"] < _GOOD_ACCURACY:
        return f"label more images{_especially(weak[:_MAX_WEAK_NAMED])}.{best}"
    if scarce or weak or facts["interval"][0] < _GOOD_LOWER_BOUND:
        more = "label more images" if "test" not in facts["scored_on"] or weak else "give more --test images"
        return f"{more}{_especially((weak or scarce)[:_MAX_NAMED])}."
    return "nothing. More labels would add little that these images can show."


def _especially(names: list[str]) -> str:
    return f", above all of {_listed(names)}" if names else ""


def _listed(names: list[str]) -> str:
    rest = len(names) - _MAX_NAMED
    return ", ".join(map(repr, names[:_MAX_NAMED])) + (f" and {rest:,} more" if rest > 0 else "")
