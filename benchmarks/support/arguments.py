"""The command line of a benchmark."""

import argparse


def make_parser(docstring: str | None) -> argparse.ArgumentParser:
    """Returns a parser whose help is the script's docstring, with its line breaks."""
    return argparse.ArgumentParser(description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter)


def parse_with_overrides(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the parser's own arguments, and the keys and values of any `--config.KEY=VALUE`."""
    arguments, words = parser.parse_known_args()
    overrides = {}
    for word in words:
        if not word.startswith("--config.") or "=" not in word:
            parser.error(f"unrecognized argument: {word}")
        key, _, value = word.removeprefix("--config.").partition("=")
        overrides[key] = value
    return arguments, overrides


def config_flags(overrides: dict[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in overrides.items()]
