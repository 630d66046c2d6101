"""One function for each command. Each imports what it needs when it runs, and prints its result to stdout."""

import argparse
import json
from typing import Any


def train(arguments: argparse.Namespace) -> None:
    from coaching_jax.configuration import load_settings

    settings = load_settings(arguments.config, arguments.overrides)
    from coaching_jax import experiment

    _print_json(experiment.train(settings, arguments.workdir))


def finetune(arguments: argparse.Namespace) -> None:
    from coaching_jax.workflows.finetune import finetune

    _print_json(finetune(arguments.run, arguments.workdir, arguments.overrides))


def evaluate(arguments: argparse.Namespace) -> None:
    from coaching_jax.workflows.evaluate import evaluate_model

    _print_json(evaluate_model(arguments.model, arguments.split or "test", arguments.test, arguments.image_size))


def config(arguments: argparse.Namespace) -> None:
    from coaching_jax.configs import PRESETS
    from coaching_jax.configuration import load_settings, preset_methods

    if arguments.config:
        _print_json(load_settings(arguments.config, arguments.overrides).to_dict())
    else:
        for preset in PRESETS:
            print(f"{preset:<20} {' '.join(preset_methods(preset))}")


def _print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, indent=2))
