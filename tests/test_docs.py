"""The commands and the programs in the README and the docs. The quick ones run as written, and all are checked."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from coaching_jax.cli.arguments import parse
from coaching_jax.configs import config_file
from coaching_jax.experiment.compare.arms import files_in, read_arms
from coaching_jax.experiment.configuration import load_settings
from tests.making import COLOURS, tinted, write_classes
from tests.running import run_here

ROOT = Path(__file__).parents[1]
_WITHOUT_US = f"""
import runpy, sys
sys.modules.update(coaching_jax=None, jax=None)
runpy.run_path({str(ROOT / "examples/onnx_predict.py")!r})
"""
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(block):
    """The words after `coaching`, and the file that they print to."""
    for line in block.replace("\\\n", "").replace("$PLACE", "--tpu=v5e-64").splitlines():
        if line.startswith("coaching "):
            command, _, output = line.partition(" > ")
            yield shlex.split(command, comments=True)[1:], "".join(output.split()[:1])


def test_every_command_parses_and_its_config_is_sound(monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    found = [words for page in PAGES for block in blocks(page, "sh") for words, _ in commands(block)]
    assert len(found) > 30
    for words in found:
        if (arguments := parse(words)).wrapped:
            arguments = parse(arguments.wrapped, needs_workdir=False)
        if arguments.command == "compare" and not files_in(arguments.methods):
            assert read_arms(arguments.config, arguments.methods, arguments.overrides)
        elif (config := vars(arguments).get("config")) and not config_file(config):
            assert load_settings(config, arguments.overrides)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', page.read_text()):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target


@pytest.mark.slow
def test_from_a_folder_to_onnx_as_written(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, revision: backbone / name)
    monkeypatch.chdir(tmp_path)
    for folder, count, seed in (("labeled", 3, 0), ("rest", 10, 100), ("new_photos", 1, 200)):
        write_classes(tmp_path / folder, count, seed)
    (block,) = (block for block in blocks(ROOT / "README.md", "sh") if "coaching fit" in block)
    for words, output in commands(block):
        result = run_here(*words)
        assert result.status == 0, result.stderr
        Path(output or "printed").write_text(result.stdout)
    assert "new_photos/red/000.jpg,red," in Path("predicted.csv").read_text()
    assert json.loads(Path("printed").read_text()) and Path("report.html").exists()

    tinted(COLOURS["green"], 300).save("photo.jpg")
    printed = subprocess.check_output([sys.executable, "-c", _WITHOUT_US, "classifier.onnx", "photo.jpg"], text=True)
    assert printed.startswith("photo.jpg\tgreen\t")
