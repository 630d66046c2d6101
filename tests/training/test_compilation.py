"""Each kind of step is compiled once, and as early as its shapes are known."""

import json

import jax
import numpy as np
import pytest

from coaching_jax.data.in_memory import ResidentSource
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.experiment.preparing import open_data
from coaching_jax.experiment.train import train
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.step import jit_step
from coaching_jax.training.trainer import Trainer
from tests.making import take_all, write_classes, write_data_set
from tests.running import assert_same_bits, overrides, rows, run_here, wait_for
from tests.training.small_run import SMALL, started


@pytest.fixture
def compiled():
    """The names of the programs that are compiled, or fetched from the cache on disk."""
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jit_step.cache_clear()
    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def test_trials_that_differ_in_traced_values_share_their_compilations_and_their_data(compiled, tmp_path):
    values = {"student.lr": 0.1, "method.follow_decay": 0.5, "method.mixup_weight": 0.5, "method.label_threshold": 0.2}
    values |= {"method.label_temperature": 0.5, "student.label_smoothing": 0.1, "method.uda_temperature": 0.5}
    values |= {"augment.prob": 0.5, "augment.magnitude": 8, "augment.cutout": 3, "augment.noise": 0.1}
    (tmp_path / "space.json").write_text(json.dumps({key: {"factor": 1.5} for key in values}))
    words = ["tune", "--config=digits", *overrides(**SMALL | values | {"augment.ops": "rotate"}, steps=9)]
    words += [f"--space={tmp_path / 'space.json'}", f"--workdir={tmp_path / 'study'}"]
    assert run_here(*words, "--trials=9", "--minutes=1e-9").json()["complete"] == 1
    assert compiled.count("jit(steps)") == 1
    compiled.clear()
    result = run_here(*words, "--trials=3")
    assert result.json()["complete"] == 3
    assert compiled == [] and result.stderr.count("To learn from") == 1
    assert len({rows(tmp_path / f"study/trial_{number}/seed_1000")[-1]["student_loss"] for number in range(3)}) == 3


def test_the_kinds_of_step_are_compiled_ahead_and_only_once(compiled):
    builder, source, state = started(steps=9, start_on_labels=2, end_on_labels=2, **{"method.feedback_every": 3})
    trainer = Trainer(builder.settings, source, builder.mesh, state)
    trainer.compile_side_by_side(state)
    assert compiled.count("jit(steps)") == 3
    assert take_all(trainer, state).step == 9
    assert compiled.count("jit(steps)") == 3


@pytest.fixture
def on_files(tmp_path):
    """The keys of a short run on class folders and a pool. Each has a damaged file."""
    write_data_set(tmp_path / "data")
    write_classes(tmp_path / "pool", 4, seed=700)
    for folder in ("data/train", "pool"):
        file = min(tmp_path.glob(f"{folder}/*/*.jpg"))
        file.write_bytes(file.read_bytes()[:100])
    paths = {"data.path": str(tmp_path / "data"), "data.unlabeled": str(tmp_path / "pool")}
    return SMALL | paths | {"data.num_labeled": 9, "data.num_validation": 6, "steps": 4}


@pytest.mark.parametrize(("start_on_labels", "kinds"), [(0, 1), (2, 2)])
def test_steps_compile_while_files_are_decoded_and_train_the_same(
    start_on_labels, kinds, on_files, compiled, tmp_path, monkeypatch
):
    settings = load_settings("digits", on_files | {"start_on_labels": start_on_labels})
    source = open_data(settings)
    assert source.summary.skipped["damaged"] == 2
    decode = ResidentSource.of

    def decode_once_compiled(*arguments):
        wait_for(lambda: compiled.count("jit(steps)") == kinds)
        return decode(*arguments)

    monkeypatch.setattr(ResidentSource, "of", decode_once_compiled)
    train(settings, tmp_path / "early")
    train(settings, tmp_path / "late", source=source)
    assert compiled.count("jit(steps)") == kinds
    assert_same_bits(tmp_path / "early", tmp_path / "late")


def test_the_rows_that_stand_for_damaged_files_are_neither_drawn_nor_measured(on_files):
    settings = load_settings("digits", on_files)
    source = open_data(settings)
    fed = next(source.feed(settings.sampler(make_mesh()), 0))
    batch = source.assemble(source.resident, fed)
    assert len(set(fed["unlabeled"].tolist())) == len(source.sample()) == 36 + 12 - 6 - 2
    assert all(image.any() for image in (*batch.labeled, *batch.unlabeled, *source.sample()))


def test_float_arrays_with_a_pool_of_files_compile_once(on_files, compiled, tmp_path):
    floats = np.random.default_rng(0).random((30, 8, 8, 3))
    np.savez(tmp_path / "floats.npz", images=floats, labels=np.arange(30) % 3)
    train(load_settings("digits", on_files | {"data.path": str(tmp_path / "floats.npz")}), tmp_path / "run")
    assert compiled.count("jit(steps)") == 1


def test_a_warm_start_is_checked_before_decoding_and_warns_once(on_files, tmp_path, monkeypatch):
    words = ["train", "--config=digits"]
    run_here(*words, *overrides(**SMALL, steps=1), f"--workdir={tmp_path / 'gray'}").json()
    pixels = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
    np.savez(tmp_path / "two.npz", images=pixels, labels=np.arange(30) % 2)
    others = on_files | {"data.path": tmp_path / "two.npz"}
    run_here(*words, *overrides(**others), f"--workdir={tmp_path / 'colour'}").json()
    words += overrides(**on_files)

    result = run_here(*words, *overrides(student__init=tmp_path / "colour"), f"--workdir={tmp_path / 'run'}")
    assert result.json()["step"] and result.stderr.count("starts afresh") == 1
    monkeypatch.delattr(ResidentSource, "of")
    result = run_here(*words, *overrides(student__init=tmp_path / "gray"), f"--workdir={tmp_path / 'refused'}")
    result.assert_refused(tmp_path / "gray")
