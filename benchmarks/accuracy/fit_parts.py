"""Measures what each part of `fit`'s method adds, on validation images, by switching it off in paired draws.

    python -m benchmarks.accuracy.fit_parts FOLDER [--pools whole one_class] [--labels 4]

fit.py describes FOLDER and the pools. The last lines leave each collection out in turn. They name the parts that the
other collections would drop, by their mean over the pools and labels, and say what that would do to the one left out.
"""

import collections
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.accuracy.fit import POOLS, draw_of, scores
from benchmarks.accuracy.image_collections import collections_in, print_row
from benchmarks.support.arguments import make_parser
from coaching_jax.apps.features import learning, projection, self_training
from coaching_jax.apps.features.head import Head
from coaching_jax.apps.fit.recipe import fit_settings

# For each part, an attribute and the value that switches the part off.
SWITCHES = {
    "whitening": (projection, "_whitening_between_neighbours", lambda points: np.eye(points.shape[1], dtype="float32")),
    "centre": (projection.Projection, "centred_between_classes", lambda self, *_: self),
    "shares": (self_training, "_PRIOR_WEIGHT", 0),
    "self-training": (self_training, "_PSEUDO_LABEL_WEIGHT", 1e-9),
    "student": (learning, "fit_head", lambda features, labels, teacher, *_: Head(teacher, [])),
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=["whole", "one_class"])
    parser.add_argument("--labels", nargs="+", type=int, default=[4], help="for each class")
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    found = [each for each in collections_in(arguments.folder) if each.is_in_means]
    gains = collections.defaultdict(list)

    print("| Pool | Labels | Part |", " | ".join(each.folder.name for each in found), "| Mean |")
    for pool in arguments.pools:
        for labels in arguments.labels:
            seeds = range(arguments.draws)
            draws = {each: [draw_of(found, pool, labels, True, each, seed) for seed in seeds] for each in found}
            whole_method = scores(draws, "fast", fit_settings({}))
            for part, switch in SWITCHES.items():
                with mock.patch.object(*switch):
                    gain = whole_method - scores(draws, "fast", fit_settings({}))
                gains[part].append(gain.mean(axis=1))
                print_row(f"{pool} | {labels} | {part}", gain, [True] * len(found))

    means = {part: np.mean(rows, axis=0) for part, rows in gains.items()}
    for index, left_out in enumerate(found):
        dropped = [f"{part} ({-gain[index]:+.2f})" for part, gain in means.items() if np.delete(gain, index).mean() < 0]
        print(f"Without {left_out.folder.name}: drop {', '.join(dropped) or 'nothing'}")


if __name__ == "__main__":
    main()
