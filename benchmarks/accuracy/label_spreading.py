"""Scores scikit-learn's LabelSpreading on the pixels of `digits`, with the splits and tuning that our methods get.

    python -m benchmarks.accuracy.label_spreading --trials=12 --trial-seeds=4 --seeds=50

As in `coaching tune`, trials are scored on validation images, with split seeds from 1,000 up. The model sees only the
training images.
"""

import json
import statistics
import warnings
from typing import Any

import numpy as np
import optuna
import scipy.stats
from sklearn.semi_supervised import LabelSpreading

from benchmarks.support.arguments import make_parser
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.experiment.preparing import open_data


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--trial-seeds", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=50)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # a narrow kernel leaves some images with no neighbour
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def objective(trial: optuna.Trial) -> float:
        trial.suggest_float("gamma", 0.5, 20, log=True)
        trial.suggest_float("alpha", 0.5, 0.999)
        return statistics.mean(score(trial.params, 1000 + seed, "validation") for seed in range(arguments.trial_seeds))

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=8, seed=0), direction="maximize")
    study.optimize(objective, arguments.trials)
    scores = [100 * score(study.best_params, seed, "test") for seed in range(arguments.seeds)]
    error = scipy.stats.sem(scores)
    print(json.dumps({**study.best_params, "test_top1": statistics.mean(scores), "standard_error": error}))


def score(parameters: dict[str, Any], seed: int, split: str) -> float:
    source: Any = open_data(load_settings("digits").reseeded(seed))
    labels = np.full(len(source.resident), -1)
    labels[source.labeled] = source.labels
    model = LabelSpreading(max_iter=1000, **parameters).fit(source.resident.reshape(len(labels), -1) / 255, labels)
    scored = source.evaluation_sets[split].collection
    return model.score(scored.pixels.reshape(len(scored), -1) / 255, scored.labels)


if __name__ == "__main__":
    main()
