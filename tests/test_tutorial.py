"""Runs the commands of docs/tutorial.md, shortened, and checks what the page says about their results."""

import contextlib
import html
import json
import re
from pathlib import Path

import pytest

from tests.running import overrides, run_here
from tests.test_docs import ROOT, blocks, commands

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/tutorial.md"
# `finetune` reads its length from the run that it starts from.
SHORTENED = overrides(steps=200, finetune__steps=20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def printed(folder):
    """Runs the commands in order, and returns each one's output by its name."""
    outputs = {}
    with contextlib.chdir(folder):
        for block in blocks(PAGE, "sh"):
            for words, _ in commands(block):
                has_config = any(word.startswith("--config=") for word in words)
                result = run_here(*words, *(SHORTENED if has_config else []))
                assert result.status == 0, result.stderr
                outputs[words[0]] = result.stdout
    return outputs


def read_json(file: Path):
    return json.loads(file.read_text())


def test_training_learns_and_leaves_the_files_that_the_page_lists(printed, folder):
    results = json.loads(printed["train"])
    assert results["validation"]["top1"] > 0.5 and results["test"]["top1"] > 0.5
    (listing,) = re.findall(r"`runs/digits`\s+then\s+holds(.*?)\.\s", PAGE.read_text(), re.DOTALL)
    names = re.findall(r"`(.+?)`", listing)
    assert len(names) == 4
    assert [name for name in names if not (folder / "runs/digits" / name).exists()] == []


def test_the_report_has_the_charts_that_the_page_explains(printed, folder):
    titles = re.findall(r"^- \*\*(.+?)\*\*", PAGE.read_text(), re.MULTILINE)
    report = html.unescape((folder / "digits.html").read_text())
    assert len(titles) == 4
    assert [title for title in titles if title not in report] == []


def test_fine_tuning_validates_no_worse_and_evaluate_repeats_its_score(printed):
    trained = json.loads(printed["train"])
    tuned = json.loads(printed["finetune"])
    assert tuned["validation"]["top1"] >= trained["validation"]["top1"]
    assert json.loads(printed["evaluate"])["top1"] == tuned["test"]["top1"]


def test_each_round_is_taught_by_the_student_before_it(printed, folder):
    for number, teacher in ((1, "runs/tuned"), (2, "runs/rounds/round_1")):
        run = f"runs/rounds/round_{number}"
        assert read_json(folder / run / "config.json")["teacher"]["init"].endswith(teacher)
        assert run in printed["rounds"].splitlines()[number]


def test_the_comparison_adds_a_control_and_pairs_three_seeds(printed, folder):
    header, *rows = printed["compare"].partition("\n\n")[0].splitlines()
    assert [row.split()[0] for row in rows] == ["supervised", "coaching", "coaching+control"]
    assert "minus the first" in header and "minus its control" in header
    coaching = read_json(folder / "runs/compared/comparison.json")["arms"][1]
    assert coaching["minus_first"]["seeds"] == coaching["minus_control"]["seeds"] == 3
