"""scikit-learn's LabelSpreading on the pixels of `digits`, with the splits and the tuning that our methods get.

    python -m benchmarks.accuracy.label_spreading --trials=12 --trial-seeds=4 --seeds=50

As in `coaching tune`, trials are scored on validation, on splits from 1,000 up. It learns from the pool alone.
"""

import argparse
import json
import statistics
import warnings
from typing import Any

import numpy as np
import optuna
from sklearn.semi_supervised import LabelSpreading

from coaching_jax.experiment.configuration import load_settings
from coaching_jax.experiment.preparing import open_data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in (("--trials", 12), ("--trial-seeds", 4), ("--seeds", 50)):
        parser.add_argument(flag, type=int, default=default)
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
    error = statistics.stdev(scores) / len(scores) ** 0.5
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
