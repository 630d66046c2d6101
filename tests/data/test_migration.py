"""Runs that commit bc9cc46 began on a wrong split resume on that split. Never regenerate the fixture.

It holds each run's data and its checkpoint of step 2 of 4. `expected.json` is the results that the run ended with.
"""

import json
import shutil
from pathlib import Path

import pytest

from coaching_jax.apps.fit import dataset
from coaching_jax.data.copies import with_digests, without_copies
from coaching_jax.data.listing import Images, list_table
from tests.running import run_here

pytestmark = pytest.mark.slow

NOTICE = "keeps the split that it began with"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrong_splits")
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/wrong_splits_v1.tar.xz", root, filter="data")
    for file in root.glob("runs/*/config.json"):
        file.write_text(file.read_text().replace("ROOT", str(root)))
    return root


@pytest.mark.parametrize(
    "name", ["npz_validation", "test_as_validation", "leaks", "unread_parts", "parts_as_classes", "fiftyone", "right"]
)
def test_a_run_resumes_on_the_split_that_it_began_with_and_says_so(name, root):
    run = root / "runs" / name
    resumed = run_here("train", f"--config={run / 'config.json'}", f"--workdir={run}")
    results, expected = resumed.json(), json.loads((run / "expected.json").read_text())
    assert "Resuming from step 2" in resumed.stderr and (NOTICE in resumed.stderr) == (name != "right")
    assert results.keys() == expected.keys()
    for part in results.keys() - {"step"}:
        assert results[part]["examples"] == expected[part]["examples"]
        assert results[part]["loss"] == pytest.approx(expected[part]["loss"], rel=1e-4)
    score = run_here("evaluate", run, "--split=validation").json()
    assert score["loss"] == pytest.approx(expected["validation"]["loss"], rel=1e-4)
    if "test" in expected:
        assert run_here("evaluate", run).json()["loss"] == pytest.approx(expected["test"]["loss"], rel=1e-4)
    else:  # today's rules may find test rows, which this run has learned from
        run_here("evaluate", run).assert_refused("has no test images")


@pytest.mark.parametrize("name", ["npz_validation", "leaks"])
def test_its_forks_and_their_fine_tuning_keep_that_split(name, root, tmp_path):
    run, fork = root / "runs" / name, tmp_path / "fork"
    expected = json.loads((run / "expected.json").read_text())["validation"]
    forked = run_here("train", f"--from={run}@2", f"--workdir={fork}")
    assert NOTICE in forked.stderr and "not the parent's" not in forked.stderr
    for score in (forked.json()["validation"], run_here("evaluate", fork, "--split=validation").json()):
        assert (score["examples"], score["loss"]) == (expected["examples"], pytest.approx(expected["loss"], rel=1e-4))
    assert NOTICE in run_here("finetune", fork, "--config.finetune.steps=1", f"--workdir={tmp_path / 'tuned'}").stderr


def test_its_config_starts_a_new_run_on_the_right_split(root, tmp_path):
    started = run_here("train", f"--config={root / 'runs/npz_validation/config.json'}", f"--workdir={tmp_path}")
    assert started.json()["validation"]["examples"] == 2 and NOTICE not in started.stderr


def test_a_fit_lists_the_images_that_it_began_with(root, log):
    """A fit is finished only on the images of its fingerprint. test_stored_formats.py finishes one."""
    table = list_table(Images(root / "leaky", root / "folders"), root / "runs/fit")
    record = json.loads((root / "runs/fit/config.json").read_text())
    assert dataset.fingerprint(without_copies(with_digests(table))) == record["fit"]["fingerprints"]["images"]
    assert NOTICE in log.text
