"""The verdict in words, from the facts that `verdict` gives."""

from collections.abc import Iterator, Sequence
from typing import Any

from coaching_jax.apps.fit.pool_mix import SIGNIFICANT

_WIDEST_USEFUL_INTERVAL = 0.3
_MIN_IMAGES_PER_CLASS = 5  # to judge its recall
_GOOD_ACCURACY = 0.95
_GOOD_LOWER_BOUND = 0.9
_RARE = 0.5  # of the share that a class has in an even pool
_MAX_RECALLS = 12
_MAX_NAMED = 12
_MAX_WEAK_NAMED = 3

Facts = dict[str, Any]


def in_words(facts: Facts, classes: Sequence[str], method: str, could_be_best: bool, has_names: bool) -> str:
    """`could_be_best` says that --quality=best is worth suggesting, and `has_names` that class names were used."""
    scored = facts.get("classes", {})
    scarce = [name for name in classes if scored.get(name, {"examples": 0})["examples"] < _MIN_IMAGES_PER_CLASS]
    if facts["examples"]:
        lines = [f"Accuracy on {facts['examples']:,} {facts['scored_on']}, with 95% intervals:"]
        lines += [*_scores(facts, method, ""), *_comparison(facts), "", *_recalls(scored), _scored_mix(facts)]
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
    if facts["pool_shares"]:
        lines += ["", *_pool(facts, method)]
    if "parent" in facts:
        lines += ["", *_changes(facts["parent"]), *_beside_parent(facts)]
    return "\n".join([*lines, "", f"Next: {_next_step(facts, scarce, could_be_best)}"])


def _scores(facts: Facts, method: str, mix: str) -> Iterator[str]:
    """`mix` begins the keys of the accuracies to show."""
    rows = {"This model" if method == "coaching" else f"This model, by {method}": mix}
    if "baseline" in facts:
        name = facts["baseline"]
        rows[name[0].upper() + name[1:]] = f"baseline_{mix}"
    return _accuracy_rows(facts, rows)


def _accuracy_rows(facts: Facts, rows: dict[str, str]) -> Iterator[str]:
    """`rows` has each model's name, and the prefix of its keys."""
    for name, prefix in rows.items():
        low, high = facts[f"{prefix}interval"]
        yield f"  {name:<{max(map(len, rows))}}  {facts[f'{prefix}top1']:6.1%}  ({low:.1%} to {high:.1%})"


def _comparison(facts: Facts) -> Iterator[str]:
    if "baseline" not in facts:
        yield "There is no baseline, since not every class has a label. Such classes are learned from their names."
        return
    if facts.get("is_baseline"):
        yield "This model is the baseline itself: held-out labels showed that the trained model was worse."
        return
    yield _difference(facts, facts["baseline_top1"], "the labels alone")
    yield "What each part adds, in points:"
    width = max(map(len, facts["gains"]))
    for part, added in facts["gains"].items():
        certainty = f"p = {added['p_value']:.1g}" if added["p_value"] < SIGNIFICANT else "within chance"
        yield f"  The {part:<{width}}  {100 * added['top1']:+5.1f}  ({certainty})"


def _difference(facts: Facts, other_top1: float, other: str) -> str:
    gain = 100 * (facts["top1"] - other_top1)
    low, high = facts["interval"]
    if facts["p_value"] < SIGNIFICANT:
        side = "better" if gain > 0 else "worse"
        return f"The model is {side} than {other}, by {abs(gain):.1f} points (p = {facts['p_value']:.1g})."
    if high - low > _WIDEST_USEFUL_INTERVAL:
        return "Too few labels to tell the two apart: the intervals are wide."
    return f"These images cannot tell the two apart ({gain:+.1f} points, p = {facts['p_value']:.2f})."


def _changes(parent: Facts) -> Iterator[str]:
    withdrawn = f", {parent['withdrawn_labels']:,} withdrawn" if parent["withdrawn_labels"] else ""
    labels = f"{parent['new_labels']:,} new, {parent['changed_labels']:,} changed{withdrawn}"
    yield f"Labels since {parent['path']}: {labels}."
    if parent["new_classes"]:
        yield f"New classes, after the earlier ones: {_listed(parent['new_classes'])}."
    if parent["lost"]:
        counts = ", ".join(f"{count:,} {role}" for role, count in parent["lost"].items())
        yield f"Left out, since their files are gone or changed: {counts}."


def _beside_parent(facts: Facts) -> Iterator[str]:
    parent = facts["parent"]
    if not parent["examples"]:
        on_the_page = " on the labeling page" if facts.get("only_random") else ""
        yield (
            "The two models cannot be compared: no scored image of an earlier class is known to be new to both. "
            f"Give --test, or label images{on_the_page} that were not in the earlier pool."
        )
        return
    yield f"Accuracy on {parent['examples']:,} {facts['scored_on']}, which neither model learned from:"
    yield from _accuracy_rows(parent, {"This model": "", "The earlier model": "parent_"})
    yield _difference(parent, parent["parent_top1"], "the earlier one")
    if parent["of_new_classes"]:
        yield f"That leaves out {parent['of_new_classes']:,} images of new classes, which the earlier model lacks."


def _recalls(scored: Facts) -> Iterator[str]:
    lowest = sorted(scored, key=lambda name: scored[name]["recall"])[:_MAX_RECALLS]
    are_all = len(lowest) == len(scored)
    yield "Recall:" if are_all else f"Recall, for the lowest {len(lowest)} of {len(scored):,} classes:"
    for name in lowest:
        low, high = scored[name]["interval"]
        recall = f"{scored[name]['recall']:4.0%}  ({low:.0%} to {high:.0%}) of {scored[name]['examples']:,}"
        yield f"  {name:<{max(map(len, lowest))}}  {recall}"


def _scored_mix(facts: Facts) -> str:
    shares = {name: scored["examples"] / facts["examples"] for name, scored in facts["classes"].items()}
    most = max(shares, key=shares.__getitem__)
    least = min(shares, key=shares.__getitem__)
    if shares[most] <= 1.5 * shares[least]:
        return f"The accuracy is for an even mix of {'these classes' if len(shares) > 1 else 'this class'}."
    ends = f"from {shares[most]:.0%} {most!r} to {shares[least]:.0%} {least!r}"
    return f"The accuracy is for this mix of classes, {ends}."


def _pool(facts: Facts, method: str) -> Iterator[str]:
    """Describes the unlabeled images: their mix, the accuracy for that mix, and the precision of their rare classes."""
    shares = facts["pool_shares"]
    largest_first = sorted(shares, key=shares.__getitem__, reverse=True)
    mix = _joined([f"{_percent(shares[name])} {name!r}" for name in largest_first])
    yield f"The unlabeled images seem to be {mix}."
    if "pool_top1" in facts:
        yield "Accuracy for that mix:"
        yield from _scores(facts, method, "pool_")
    rare = [name for name in reversed(largest_first) if shares[name] < _RARE / len(shares)]
    for name in [name for name in rare if name in facts.get("classes", {})][:_MAX_NAMED]:
        scores = facts["classes"][name]
        precision = "no precision can be measured"
        if "precision" in scores:
            low, high = scores["precision_interval"]
            precision = f"its precision in that mix is {scores['precision']:.0%} ({low:.0%} to {high:.0%})"
        yield f"{name!r} is rare. Its recall is {scores['recall']:.0%}, and {precision}."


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
    worst = {name: min(scores["recall"], scores.get("precision", 1)) for name, scores in facts["classes"].items()}
    weak = [name for name in sorted(worst, key=worst.__getitem__) if worst[name] < 0.9]
    if facts["top1"] < _GOOD_ACCURACY:
        return f"label more images{_especially(weak[:_MAX_WEAK_NAMED])}.{best}"
    if scarce or weak or facts["interval"][0] < _GOOD_LOWER_BOUND:
        more = "label more images" if "test" not in facts["scored_on"] or weak else "give more --test images"
        return f"{more}{_especially((weak or scarce)[:_MAX_NAMED])}."
    return "nothing. More labels would add little that these images can show."


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"


def _especially(names: list[str]) -> str:
    return f", above all of {_listed(names)}" if names else ""


def _listed(names: list[str]) -> str:
    return _joined([repr(name) for name in names])


def _joined(phrases: list[str]) -> str:
    rest = len(phrases) - _MAX_NAMED
    return ", ".join(phrases[:_MAX_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
