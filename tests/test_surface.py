"""The public surface is what fixtures/surface.txt lists. A line may be added there, and never removed."""

import argparse
import inspect
import typing
from pathlib import Path

from flax.traverse_util import flatten_dict

import coaching_jax
from coaching_jax.cli.arguments import make_parser
from coaching_jax.configs import PRESETS
from coaching_jax.configuration import preset_methods
from coaching_jax.methods import METHODS
from coaching_jax.settings import Settings
from tests.running import rows


def commands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for inner in action.choices.values() for line in commands(inner))
        elif action.dest != "help":
            name = "/".join(action.option_strings) or action.dest.upper()
            for choice in action.choices or [None]:
                word = f"{name}={choice}" if choice else name
                yield f"{parser.prog} {word if action.required else f'[{word}]'}"


def keys(kind, prefix):
    for name, annotation in typing.get_type_hints(kind).items():
        options = (annotation, *typing.get_args(annotation))
        choices = [c for o in options if typing.get_origin(o) is typing.Literal for c in typing.get_args(o)]
        yield from (f"key {prefix}{name}{f'={choice}' * bool(choice)}" for choice in ("", *choices))


def all_keys():
    settings = Settings.of_method("coaching")
    groups = {path[0] for path in flatten_dict(settings.to_dict()) if path[1:]}
    yield from (line for line in keys(Settings, "") if line.removeprefix("key ") not in groups)
    for group in groups - {"method"}:
        yield from keys(type(getattr(settings, group)), f"{group}.")
    for name, method in METHODS.items():
        yield from keys(method, f"{name}:method.")


def python():
    members = {name: getattr(coaching_jax, name) for name in coaching_jax.__all__}
    members |= {
        f"Classifier.{name}": member for name, member in vars(coaching_jax.Classifier).items() if name[0] != "_"
    }
    for name, member in members.items():
        assert member.__doc__
        if not inspect.isfunction(member):
            yield f"python {name}"
            continue
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
        yield f"python {name}{inspect.Signature(bare)}"


def surface(run):
    yield from commands(make_parser())
    yield from all_keys()
    yield from (f"preset {preset}:{method}" for preset in PRESETS for method in preset_methods(preset))
    yield from python()
    yield from (f"metrics.jsonl {name}" for row in rows(run) for name in row)
    results = flatten_dict(coaching_jax.load(run).results)
    yield from (f"results.json {'.'.join(path[:2])}" for path in results)


def test_nothing_is_lost_and_nothing_is_added_by_accident(trained):
    promised = Path(__file__).with_name("fixtures").joinpath("surface.txt").read_text().splitlines()
    assert sorted(set(surface(trained))) == promised
