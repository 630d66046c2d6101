"""The command line's grammar. This imports nothing heavy, so that --help answers at once."""

import argparse
import importlib.metadata
from collections.abc import Sequence
from typing import Any, NoReturn

from coaching_jax.errors import UserError, unknown

_OVERRIDE = "--config."
_CONFIG = "PRESET[:METHOD], FILE.py or config.json"
_MODEL = "a run directory, or RUN:teacher"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation would break when a flag is added

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise unknown(action.dest, value, action.choices)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="coaching", description="Train an image classifier from few labels and many unlabeled images."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, overrides: bool = False) -> argparse.ArgumentParser:
        epilog = "Any key of the config can be set with --config.KEY=VALUE." if overrides else None
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        command.set_defaults(takes_overrides=overrides)
        return command

    def add_workdir(command: argparse.ArgumentParser) -> None:
        command.add_argument("--workdir", required=True, metavar="DIR", help="where the run is kept, and resumed from")

    train = add("train", "Train a network, or resume its training.", overrides=True)
    train.add_argument("--config", required=True, help=_CONFIG)
    add_workdir(train)

    finetune = add("finetune", "Fine-tune a run's student on the labeled images.", overrides=True)
    finetune.add_argument("run", metavar="RUN", help="a run directory")
    add_workdir(finetune)

    evaluate = add("evaluate", "Score a model, as JSON.")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL)
    data = evaluate.add_mutually_exclusive_group()
    data.add_argument("--split", choices=("validation", "test"), help="of the run's own data (default: test)")
    data.add_argument("--test", metavar="DIR", help="other images, in one folder for each class")
    evaluate.add_argument("--image-size", metavar="N", help="pixels (default: the size that the run evaluated at)")

    config = add("config", "List the presets, or print one as JSON.", overrides=True)
    config.add_argument("config", nargs="?", metavar="PRESET[:METHOD]", help=_CONFIG)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The arguments, with every --config.KEY=VALUE in `overrides`, wherever it stood."""
    words, others, overrides = list(argv), [], {}
    while words:
        word = words.pop(0)
        if not word.startswith(_OVERRIDE):
            others.append(word)
            continue
        key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        if not equals and (not words or words[0].startswith("--")):
            raise UserError(f"{word} needs a value: {word}=VALUE.")
        overrides[key] = value if equals else words.pop(0)
    arguments = make_parser().parse_args(others)
    if overrides and not arguments.takes_overrides:
        raise UserError(f"`coaching {arguments.command}` takes no --config.KEY=VALUE.")
    arguments.overrides = overrides
    return arguments


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(importlib.metadata.version("coaching-jax"))
        parser.exit()
