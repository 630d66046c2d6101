"""How a run ends on a terminal."""

import datetime
import shlex
from typing import Any


def in_words(results: dict[str, Any], workdir: str, seconds: float) -> str:
    """From what results.json holds."""
    lines = [f"Done in {datetime.timedelta(seconds=round(seconds))}, with the student of step {results['step']:,}."]
    scores = {split: results[split] for split in ("validation", "test") if split in results}
    for split, score in scores.items():
        lines.append(f"  {split.capitalize():<10}  {score['top1']:6.1%} right, of {score['examples']:,} images")
    if not scores:
        lines.append("  There were no validation or test images to score it on.")
    model = shlex.quote(f"./{workdir}" if workdir.startswith("-") else workdir)
    lines += [
        f"The model is in {model}. Next:",
        f"  coaching report {model}            # curves, confusions and images, in report.html",
        f"  coaching predict {model} IMAGES    # a class for each image",
    ]
    return "\n".join(lines)
