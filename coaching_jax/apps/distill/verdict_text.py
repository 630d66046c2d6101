"""The student beside its teacher, in words."""

import shlex
from typing import Any

_SIGNIFICANT = 0.05
_NO_COMPARISON = "A teacher that learned these labels scores far too high on them. To compare, give --test."


def in_words(facts: dict[str, Any], workdir: str) -> str:
    lines = [f"{'':<9}{'Megabytes':>9}  {'Milliseconds an image':>21}" + "  Accuracy" * ("top1" in facts)]
    for name, costs, score in (("Teacher", facts["teacher"], facts["teacher"]), ("Student", facts["student"], facts)):
        accuracy = f"  {_with_interval(score)}" if "top1" in score else ""
        lines.append(f"{name:<9}{costs['megabytes']:9.1f}  {costs['milliseconds']:21.1f}{accuracy}")
    lines.append("")
    if "top1" in facts:
        lines.append(f"Accuracy is on {facts['examples']:,} {facts['scored_on']}, with 95% intervals.")
        lines.append(_comparison(facts) if "p_value" in facts else _NO_COMPARISON)
    else:
        lines.append("There are no labels to score on. Give --test for an accuracy.")
    agreement = facts["agreement"]
    lines += [
        f"They agree on {_with_interval(agreement)} of {agreement['examples']:,} images that the student never saw.",
        "",
        f"Next: coaching export {shlex.quote(workdir)} --format=onnx --output=student.onnx",
    ]
    return "\n".join(lines)


def _comparison(facts: dict[str, Any]) -> str:
    gain = 100 * (facts["top1"] - facts["teacher"]["top1"])
    if facts["p_value"] >= _SIGNIFICANT:
        return f"These images cannot tell the two apart ({gain:+.1f} points, p = {facts['p_value']:.2f})."
    if gain > 0:
        return f"The student is better, by {gain:.1f} points (p = {facts['p_value']:.1g})."
    return f"The student is worse, by {-gain:.1f} points (p = {facts['p_value']:.1g}). More images and --minutes help."


def _with_interval(score: dict[str, Any]) -> str:
    low, high = score["interval"]
    return f"{score['top1']:.1%} ({low:.1%} to {high:.1%})"
