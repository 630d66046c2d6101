"""Defines and parses the command line. It imports nothing heavy, so that --help answers at once."""

import argparse
import contextlib
import importlib.metadata
import logging
from collections.abc import Sequence
from typing import Any, NoReturn

from coaching_jax.support.errors import UserError, unknown

logger = logging.getLogger(__name__)

_OVERRIDE = "--config."
_DATA_FLAGS = (
    *("--test", "--labels", "--classes", "--images"),
    *("--config.data.path", "--config.data.unlabeled", "--config.data.validation", "--config.data.test"),
)
_CONFIG_HELP = "PRESET[:METHOD], FILE.py or config.json"
_MODEL_HELP = "RUN[@STEP|@last|@best][:teacher], an exported safetensors file or hf:REPO"


class _Store(argparse.Action):
    """Stores a flag's value as argparse does, but drops no earlier one in silence."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        if flag and earlier not in (self.default, value):
            _note_repeated(flag, earlier, value)
        setattr(namespace, self.dest, value)


def _note_repeated(flag: str, earlier: object, later: object) -> None:
    """A script may well override a setting that it gave before. But whoever names data twice means both."""
    if flag in _DATA_FLAGS:
        raise UserError(f"{flag} is given twice, as {earlier} and {later}, and takes one value here.")
    logger.warning("%s is given twice: %s takes the place of %s.", flag, later, earlier)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation would break when a flag is added
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise unknown(action.dest, value, action.choices)


def make_parser(needs_workdir: bool = True) -> argparse.ArgumentParser:
    description = "Train an image classifier from few labels and many unlabeled images."
    parser = _Parser(prog="coaching", description=description)
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, overrides: bool = False, opens_runs: bool = True) -> argparse.ArgumentParser:
        epilog = "Any key of the config can be set with --config.KEY=VALUE." if overrides else None
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        command.set_defaults(takes_overrides=overrides, trust_code=False)
        if opens_runs:
            help = "import the module:Name that a stored run or model names, which runs that code"
            command.add_argument("--trust-code", action="store_true", help=help)
        return command

    def add_workdir(command: argparse.ArgumentParser) -> None:
        help = "where the run is kept, and resumed from"
        command.add_argument("--workdir", required=needs_workdir, metavar="DIR", help=help)

    # The trainer.
    train = add("train", "Train a network, or resume its training.", overrides=True)
    train.add_argument("--config", default="", help=_CONFIG_HELP)
    help = "start from this checkpoint of another run, and with its config"
    train.add_argument("--from", dest="start_from", metavar="RUN[@STEP]", help=help)
    add_workdir(train)

    finetune = add("finetune", "Fine-tune a run's student on the labeled images.", overrides=True)
    finetune.add_argument("run", metavar="RUN", help="RUN[@STEP|@last|@best][:teacher]")
    add_workdir(finetune)

    rounds = add("rounds", "Train round after round: each student becomes the next teacher.", overrides=True)
    rounds.add_argument("--config", default="", help=_CONFIG_HELP)
    help = "go on from other rounds or from a run, and with their config"
    rounds.add_argument("--from", dest="start_from", metavar="ROUNDS|RUN[@STEP]", help=help)
    rounds.add_argument("--rounds", required=True, type=_count, metavar="N", help="raise it to train more rounds")
    help = "stop once this many rounds in a row have not improved on validation"
    rounds.add_argument("--patience", type=_count, metavar="N", help=help)
    add_workdir(rounds)

    compare = add("compare", "Compare methods, or variants of one, on paired seeds and splits.", overrides=True)
    compare.add_argument("--config", required=True, help=_CONFIG_HELP)
    help = "each is METHOD or a config file, then any +KEY=VALUE, then perhaps +finetune"
    compare.add_argument("--methods", required=True, metavar="A,B", help=help)
    compare.add_argument("--seeds", required=True, type=_count, metavar="N", help="raise it to add more")
    add_workdir(compare)

    tune = add("tune", "Search for the settings that score best on validation.", overrides=True)
    tune.add_argument("--config", required=True, help=_CONFIG_HELP)
    tune.add_argument("--trials", required=True, type=_count, metavar="N", help="the total over all workers")
    tune.add_argument("--minutes", type=_positive, metavar="N", help="start no trial that would end after this time")
    tune.add_argument("--space", metavar="FILE.json", help="what to try for each key (default: the method's own)")
    tune.add_argument("--seeds", type=_count, default=1, metavar="N", help="runs in each trial (default: 1)")
    tune.add_argument("--trial-steps", type=_count, metavar="N", help="(default: steps, at most 50,000)")
    add_workdir(tune)

    benchmark = add("benchmark", "Time a config on this machine, and say how long its run would take.", overrides=True)
    benchmark.add_argument("--config", required=True, help=_CONFIG_HELP)
    benchmark.add_argument("--output", metavar="FILE.json", help="a new file, to store the figures in")

    config = add("config", "List the presets, or print one as JSON.", overrides=True)
    config.add_argument("config", nargs="?", metavar="PRESET[:METHOD]", help=_CONFIG_HELP)

    _add_launch(add("launch", "Run a command on a Cloud TPU slice. The command follows `--`.", opens_runs=False))
    _add_data(add("data", "Check a data set, or pack it into shards.", opens_runs=False))

    # Using a trained model.
    evaluate = add("evaluate", "Score a model, as JSON.")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    data = evaluate.add_mutually_exclusive_group()
    splits = ("validation", "test", "labeled", "unlabeled")
    data.add_argument("--split", choices=splits, help="of the run's own data (default: test)")
    help = "other images: class folders, shards, an .npz file, or a file of paths and labels"
    data.add_argument("--test", metavar="DIR|CSV", help=help)
    _add_columns(evaluate)
    evaluate.add_argument("--image-size", metavar="N", help="pixels (default: the size that the run evaluated at)")

    predict = add("predict", "Classify images, as CSV.")
    predict.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    predict.add_argument("paths", metavar="PATH", nargs="+", help="image files, or trees of folders")
    predict.add_argument("--top", type=_count, default=1, metavar="K", help="how many classes for each image")
    predict.add_argument("--unknown", action="store_true", help="flag images unlike all that the model learned from")
    help = "add the columns for a review, after which `fit` takes the output as labels"
    predict.add_argument("--review", action="store_true", help=help)

    export = add("export", "Write a model for another runtime.")
    export.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    export.add_argument("--format", required=True, choices=("safetensors", "savedmodel", "onnx"))
    export.add_argument("--output", required=True, metavar="PATH", help="a new file, or for savedmodel a new folder")
    export.add_argument("--quantize", choices=("int8",), help="for onnx: a quarter of the size")
    help = "to calibrate --quantize, and to compare the export with the model (default: the model's own)"
    export.add_argument("--images", metavar="DIR", help=help)

    report = add("report", "Write one HTML page on one run or several.")
    report.add_argument("runs", metavar="RUN", nargs="+", help="a run, a fit, or a directory of runs")
    report.add_argument("--output", default="report.html", metavar="FILE.html", help="(default: report.html)")

    # The tools for a folder of one's own images.
    label = add("label", "Label a folder of images in your browser, while a model learns.", overrides=True)
    label.add_argument("path", metavar="DIR", help="any tree of folders")
    label.add_argument("--labels", required=True, metavar="FILE.csv", help="where the labels are saved, and read from")
    label.add_argument("--classes", metavar="A,B,...", help="the classes to start with. The page can add more")
    label.add_argument("--workdir", metavar="DIR", help="for the fit at the end (default: beside the label file)")
    help = "of the fit at the end: best adds SigLIP (default: fast)"
    label.add_argument("--quality", choices=("fast", "best"), help=help)
    label.add_argument("--port", type=_port, default=0, metavar="N", help="(default: any that is free)")
    label.add_argument("--no-browser", action="store_true", help="only print the page's address")

    suggest = add("suggest", "List the images most worth labeling next, as a label file to fill in.", overrides=True)
    _add_images(suggest, "--unlabeled", required=True, metavar="DIR", help="any tree of folders")
    _add_images(suggest, "--labeled", metavar="DIR|CSV", help="the labels so far")
    suggest.add_argument("--count", required=True, type=_count, metavar="N", help="how many images to list")
    _add_columns(suggest)

    fit = add("fit", "Make a classifier from your own images, and say how good it is.", overrides=True)
    help = "an earlier fit, to take the labels, pool, test images, classes and settings from. What is given is added"
    fit.add_argument("--from", dest="parent", metavar="FIT", help=help)
    _add_images(fit, "--labeled", metavar="DIR|CSV", help="class folders, a file of paths and labels, or a data set")
    help = "the classes' names, which serve even with no label; or a file with the columns label and description"
    fit.add_argument("--classes", metavar="A,B,...|CSV", help=help)
    _add_images(fit, "--unlabeled", metavar="DIR", help="any tree of folders")
    _add_images(fit, "--test", metavar="DIR|CSV", help="labeled images to score on (default: cross-validate)")
    help = "best adds SigLIP, which reads the classes' names too (default: fast, and best with --classes)"
    fit.add_argument("--quality", choices=("fast", "best"), help=help)
    fit.add_argument("--siglip", metavar="hf:FOLDER", help="a copy of SigLIP on this machine, or another of its kind")
    _add_columns(fit)
    add_workdir(fit)

    distill = add("distill", "Distill a model into a small, fast network.", overrides=True)
    distill.add_argument("model", metavar="MODEL", help=f"the teacher: a fit, {_MODEL_HELP}")
    _add_images(distill, "--unlabeled", metavar="DIR", help="the images to teach on (default: a fit's own)")
    _add_images(distill, "--labeled", metavar="DIR|CSV", help="labeled images to teach on (default: a fit's own)")
    _add_images(distill, "--test", metavar="DIR|CSV", help="labeled images to score both on (default: a fit's own)")
    distill.add_argument("--minutes", type=_positive, metavar="N", help="take as many steps as fit into this time")
    _add_columns(distill)
    add_workdir(distill)
    return parser


def _add_images(command: argparse.ArgumentParser, flag: str, help: str, **options: Any) -> None:
    command.add_argument(flag, action="append", help=f"{help}. It may be repeated", **options)


def _add_columns(command: argparse.ArgumentParser) -> None:
    for name in ("path", "label"):
        help = f"the label file's column of {name}s, if its header does not make that clear"
        command.add_argument(f"--{name}-column", default="", metavar="NAME", help=help)


def _add_data(data: argparse.ArgumentParser) -> None:
    actions = data.add_subparsers(dest="action", required=True, metavar="ACTION")
    check = actions.add_parser("check", help="Decode every image; report counts, damage and duplicates as JSON.")
    shard = actions.add_parser("shard", help="Pack a data set into TFRecord shards.")
    for action in (check, shard):
        action.add_argument("path", metavar="PATH", help="a data set in any format that training reads")
        action.add_argument("--unlabeled", action="store_true", help="take every image below PATH, without labels")
        _add_columns(action)
    check.add_argument("--test", metavar="DIR|CSV", help="test images, to look for among those at PATH")
    help = "for shards that do not record their classes (default: 1000)"
    check.add_argument("--num-classes", type=_count, default=1000, metavar="N", help=help)
    shard.add_argument("--output", required=True, metavar="DIR", help="a new folder, local or gs://")
    shard.add_argument("--shards", type=_count, metavar="N", help="for training (default: 1,252 images each)")


def _add_launch(launch: argparse.ArgumentParser) -> None:
    launch.add_argument("action", choices=("check", "up", "status", "logs", "down"))
    launch.add_argument("--tpu", required=True, metavar="TYPE", help="such as v4-64, v5e-64, v5p-32 or v6e-32")
    launch.add_argument("--zone", help="not needed by check")
    launch.add_argument("--project", help="not needed by check")
    launch.add_argument("--name", default="coaching", help="the slice's name (default: coaching)")
    capacity = launch.add_mutually_exclusive_group()
    capacity.add_argument("--spot", action="store_true", help="cheaper, and can be taken away at any moment")
    capacity.add_argument("--reserved", action="store_true", help="use the project's reserved capacity")
    help = "your own modules, for the workers: at most 100 MB, without hidden files and what git ignores"
    launch.add_argument("--code", metavar="DIR", help=help)
    help = "another package for the workers; may be repeated"
    launch.add_argument("--pip", action="append", default=[], metavar="REQUIREMENT", help=help)
    help = "a variable for the command, by default with the value that it has here; may be repeated"
    launch.add_argument("--env", action="append", default=[], metavar="NAME[=VALUE]", help=help)
    help = "stop the command and delete the slice this many hours from now, even if this machine is gone"
    launch.add_argument("--max-hours", type=_positive, metavar="N", help=help)
    help = "keep running, to replace a preempted slice and to delete the slice when the command ends"
    launch.add_argument("--supervise", action="store_true", help=help)
    help = "give up when there has been no active slice for this long (default: 48)"
    launch.add_argument("--max-wait", type=_positive, default=48.0, metavar="HOURS", help=help)
    launch.add_argument("--internal-ips", action="store_true", help="give the workers no external addresses")
    launch.add_argument("--tunnel-through-iap", action="store_true", help="reach them from outside their network")
    launch.add_argument("--network", help="(default: default)")
    launch.add_argument("--subnetwork", help="(default: default)")
    launch.add_argument("--service-account", metavar="EMAIL", help="of the workers (default: Compute Engine's)")
    launch.add_argument("--follow", action="store_true", help="for logs: keep printing new lines, of up to 64 workers")
    launch.add_argument("--dry-run", action="store_true", help="print the gcloud commands, and run none")


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"must be a whole number below 65536, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def parse(argv: Sequence[str], needs_workdir: bool = True) -> argparse.Namespace:
    """Every --config.KEY=VALUE goes into `overrides`, and the words after `launch`'s `--` into `wrapped`."""
    words = list(argv)
    others = list[str]()
    overrides: dict[str, str] = {}
    while words and not (others[:1] == ["launch"] and words[0] == "--"):
        word = words.pop(0)
        if not word.startswith(_OVERRIDE):
            others.append(word)
            continue
        key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        if not equals and (not words or words[0].startswith("--")):
            raise UserError(f"{word} needs a value: {word}=VALUE.")
        value = value if equals else words.pop(0)
        if overrides.get(key, value) != value:
            _note_repeated(_OVERRIDE + key, overrides[key], value)
        overrides[key] = value
    arguments = make_parser(needs_workdir).parse_args(others)
    if overrides and not arguments.takes_overrides:
        raise UserError(f"`coaching {arguments.command}` takes no --config.KEY=VALUE.")
    if "start_from" in arguments and not (arguments.config or arguments.start_from):
        raise UserError(f"`coaching {arguments.command}` needs --config, or --from.")
    arguments.overrides = overrides
    arguments.wrapped = words[1:]
    return arguments


class _Version(argparse.Action):
    """Looks the version up only on request, so that a checkout that is not installed can still run."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(importlib.metadata.version("coaching-jax"))
        parser.exit()
