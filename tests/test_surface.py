"""What the user docs show is promised, and fixtures/surface.txt lists it. Removing a line needs one in CHANGELOG.md."""

import argparse
import inspect
import re
import typing
from pathlib import Path

from flax.traverse_util import flatten_dict

import coaching_jax
from coaching_jax.cli.arguments import make_parser
from coaching_jax.configs import PRESETS, preset_methods
from coaching_jax.methods import METHODS
from coaching_jax.methods.coaching import Coaching
from coaching_jax.methods.distillation import Distillation
from coaching_jax.training.settings import Settings
from tests.running import rows

ROOT = Path(__file__).parents[1]
PAGES = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/architecture.md", ROOT / "docs/contributing.md"}
USER_DOCS = "\n".join(page.read_text() for page in PAGES)

# Those members of `extend`'s classes that are promised.
EXTEND_MEMBERS = {
    "Batch": "views labels select unlabeled_index",
    "Coaching": "student_loss teacher_loss",
    "Learner": "params num_classes forward predict update",
    "Method": "teacher views init step",
    "State": "step student teacher memory ramp",
}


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
    yield from set(keys(Distillation, "distill:method.")) - set(keys(Coaching, "distill:method."))


def python():
    members = {name: getattr(coaching_jax, name) for name in coaching_jax.__all__}
    for module in ("extend", "sklearn"):
        module_of = getattr(coaching_jax, module)
        members |= {f"{module}.{name}": getattr(module_of, name) for name in module_of.__all__}
    for name in ("Classifier", "sklearn.CoachingClassifier"):
        members |= {f"{name}.{key}": member for key, member in vars(members[name]).items() if is_own(key)}
    members["sklearn.CoachingClassifier.__init__"] = coaching_jax.sklearn.CoachingClassifier.__init__
    for name, keys in EXTEND_MEMBERS.items():
        for key in keys.split():
            kind = members[f"extend.{name}"]
            if key in kind.__dataclass_fields__:
                yield f"python extend.{name}.{key}"
            else:
                members[f"extend.{name}.{key}"] = getattr(kind, key)
    for name, member in members.items():
        assert member.__doc__ or name.endswith("__init__"), name
        if not inspect.isfunction(member):
            yield f"python {name}"
            continue
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
        yield f"python {name}{inspect.Signature(bare)}"


def is_own(name):
    return name[0] != "_" and not name.endswith("_request")  # scikit-learn adds those


def test_the_reference_names_all_of_the_python_interface():
    reference = (ROOT / "docs/python.md").read_text()
    names = {re.match(r"python ([\w.]+)", line)[1].rpartition(".")[2] for line in python()} - {"__init__"}
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", reference)] == []


def is_shown(name):
    return re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", USER_DOCS)


def test_the_docs_show_every_flag():
    """tests/experiment/test_config.py asks the same of every key."""
    flags = {flag for line in commands(make_parser()) for flag in re.findall(r"--[\w-]+", line)}
    assert len(flags) > 30 and sorted(flag for flag in flags if not is_shown(flag)) == []


def surface(run):
    yield from commands(make_parser())
    yield from all_keys()
    yield from (f"preset {preset}:{method}" for preset in PRESETS for method in preset_methods(preset))
    yield from python()
    yield from (f"metrics.jsonl {name}" for row in rows(run) for name in row)
    results = {path[:2] for path in flatten_dict(coaching_jax.load(run).results)}
    yield from (f"results.json {'.'.join(path)}" for path in results)


def test_nothing_is_lost_and_nothing_is_added_by_accident(trained):
    assert sorted(set(surface(trained))) == (ROOT / "tests/fixtures/surface.txt").read_text().splitlines()
