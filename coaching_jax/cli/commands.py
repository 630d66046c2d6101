"""One function for each command, which prints the command's result to stdout.

Each imports what it needs when it runs, and checks its input before the slowest imports, so that a mistake is quick.
"""

import argparse
import datetime
import json
import math
import shlex
import sys
import time
from typing import TYPE_CHECKING, Any

from coaching_jax.cli.early_checks import columns_of
from coaching_jax.configs import PRESETS, preset_methods

if TYPE_CHECKING:
    from coaching_jax.data.listing import Images


def fit(arguments: argparse.Namespace) -> None:
    from coaching_jax.apps.fit.listing import FitArguments, list_inputs

    fit_arguments = FitArguments(
        images=_images(arguments),
        classes=arguments.classes,
        quality=arguments.quality,
        siglip=arguments.siglip,
        start_from=arguments.parent,
        workdir=arguments.workdir,
        overrides=arguments.overrides,
    )
    listed = list_inputs(fit_arguments)
    from coaching_jax.apps.fit.fitting import fit

    print(fit(fit_arguments, listed)["verdict"]["text"])


def distill(arguments: argparse.Namespace) -> None:
    from coaching_jax.apps.distill.listing import DistillArguments, list_images

    distill_arguments = DistillArguments(
        model=arguments.model,
        images=_images(arguments),
        workdir=arguments.workdir,
        minutes=arguments.minutes,
        overrides=arguments.overrides,
    )
    images, table = list_images(distill_arguments)
    from coaching_jax.apps.distill.distilling import distill

    print(distill(distill_arguments, images, table)["verdict"]["text"])


def suggest(arguments: argparse.Namespace) -> None:
    from coaching_jax.data.listing import list_table

    table = list_table(_images(arguments))
    from coaching_jax.apps.suggest import suggest, write_blank_labels

    write_blank_labels(suggest(table, arguments.count, arguments.overrides), sys.stdout)


def label(arguments: argparse.Namespace) -> None:
    from coaching_jax.apps.label.arguments import LabelArguments
    from coaching_jax.apps.label.serving import serve

    label_arguments = LabelArguments(
        folder=arguments.path,
        labels=arguments.labels,
        classes=arguments.classes,
        quality=arguments.quality,
        workdir=arguments.workdir,
        overrides=arguments.overrides,
        trust_code=arguments.trust_code,
    )
    serve(label_arguments, arguments.port, opens_browser=not arguments.no_browser)


def train(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    if arguments.start_from:
        from coaching_jax.experiment.train import train_from

        results = train_from(arguments.start_from, arguments.config, arguments.overrides, arguments.workdir)
        return _print_results(results, arguments.workdir, started)
    from coaching_jax.experiment.configuration import load_request, stored_settings

    request = load_request(arguments.config, arguments.overrides)
    from coaching_jax.experiment.train import train

    settings = request.resuming(stored_settings(arguments.workdir))
    _print_results(train(settings, arguments.workdir), arguments.workdir, started)


def finetune(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    from coaching_jax.experiment.finetune import finetune

    _print_results(finetune(arguments.run, arguments.workdir, arguments.overrides), arguments.workdir, started)


def rounds(arguments: argparse.Namespace) -> None:
    from coaching_jax.experiment.configuration import load_request

    request = None if arguments.start_from else load_request(arguments.config, arguments.overrides)
    from coaching_jax.experiment.rounds import Rounds, table
    from coaching_jax.training.run_directory import RunDirectory

    series = Rounds(RunDirectory.at(arguments.workdir), arguments.rounds, arguments.patience)
    if request:
        _print(table(series.train(request)))
    else:
        _print(table(series.train_from(arguments.start_from, arguments.config, arguments.overrides)))


def compare(arguments: argparse.Namespace) -> None:
    from coaching_jax.experiment.compare.arms import read_arms

    arms = read_arms(arguments.config, arguments.methods, arguments.overrides, arguments.workdir)
    from coaching_jax.experiment.compare import comparing, summary

    _print(summary.table(comparing.compare(arms, arguments.seeds, arguments.workdir)))


def tune(arguments: argparse.Namespace) -> None:
    deadline = time.monotonic() + 60 * (arguments.minutes or math.inf)
    from coaching_jax.experiment.configuration import load_request

    request = load_request(arguments.config, arguments.overrides)
    from coaching_jax.experiment.tune.tuning import tune

    plan = (arguments.space, arguments.seeds, arguments.trial_steps)
    _print_json(tune(request, arguments.trials, arguments.workdir, *plan, deadline))


def benchmark(arguments: argparse.Namespace) -> None:
    from coaching_jax.experiment.configuration import load_settings

    settings = load_settings(arguments.config, arguments.overrides)
    from coaching_jax.experiment.benchmark.benchmarking import benchmark

    _print_json(benchmark(settings, arguments.output))


def evaluate(arguments: argparse.Namespace) -> None:
    from coaching_jax.experiment.evaluate import evaluate_model

    split = arguments.split or "test"
    _print_json(evaluate_model(arguments.model, split, arguments.test, arguments.image_size, columns_of(arguments)))


def predict(arguments: argparse.Namespace) -> None:
    from coaching_jax.experiment.predict import predict

    predict(arguments.model, arguments.paths, arguments.top, arguments.unknown, arguments.review, sys.stdout)


def export(arguments: argparse.Namespace) -> None:
    from coaching_jax.experiment.export.exporting import export

    report = export(arguments.model, arguments.format, arguments.output, arguments.quantize, arguments.images)
    _print_json(report)


def report(arguments: argparse.Namespace) -> None:
    from coaching_jax.experiment.report.page import write_report

    print(write_report(arguments.runs, arguments.output))


def config(arguments: argparse.Namespace) -> None:
    if arguments.config:
        from coaching_jax.experiment.configuration import load_settings

        _print_json(load_settings(arguments.config, arguments.overrides).to_dict())
    else:
        for preset in PRESETS:
            print(f"{preset:<20} {' '.join(preset_methods(preset))}")


def data(arguments: argparse.Namespace) -> None:
    from coaching_jax.experiment.data_commands import check, shard

    columns = columns_of(arguments)
    if arguments.action == "check":
        _print_json(check(arguments.path, arguments.num_classes, arguments.unlabeled, arguments.test, columns))
    else:
        _print_json(shard(arguments.path, arguments.output, arguments.shards, arguments.unlabeled, columns))


def launch(arguments: argparse.Namespace) -> None:
    from coaching_jax.cli.launch import launch

    launch(arguments)


def is_first_process() -> bool:
    """Returns whether this process reports. In a job on several hosts, only the first does."""
    jax = sys.modules.get("jax")
    return not (jax and jax.distributed.is_initialized() and jax.process_index())


def _images(arguments: argparse.Namespace) -> "Images":
    from coaching_jax.data.listing import Images, Locations

    given = (getattr(arguments, flag, None) for flag in ("labeled", "unlabeled", "test"))
    labeled, unlabeled, test = (Locations(values) if values else None for values in given)
    return Images(labeled, unlabeled, test, columns_of(arguments))


def _print_results(results: dict[str, Any], workdir: str, started: float) -> None:
    """Prints a summary on a terminal, and otherwise results.json's content."""
    if not sys.stdout.isatty():
        return _print_json(results)
    elapsed = datetime.timedelta(seconds=round(time.monotonic() - started))
    _print(f"Done in {elapsed}, with the student of step {results['step']:,}.")
    scores = {split: results[split] for split in ("validation", "test") if split in results}
    for split, score in scores.items():
        _print(f"  {split.capitalize():<10}  {score['top1']:6.1%} right, of {score['examples']:,} images")
    if not scores:
        _print("  There were no validation or test images to score it on.")
    model = shlex.quote(f"./{workdir}" if workdir.startswith("-") else workdir)
    _print(f"The model is in {model}. Next:")
    _print(f"  coaching report {model}            # curves, confusions and images, in report.html")
    _print(f"  coaching predict {model} IMAGES    # a class for each image")


def _print_json(content: dict[str, Any]) -> None:
    _print(json.dumps(content, indent=2))


def _print(text: str) -> None:
    if is_first_process():
        print(text)
