"""`coaching train`, `finetune`, `evaluate` and `rounds`, and the Python interface, as a user runs them."""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import coaching_jax
from coaching_jax.cli.main import main
from coaching_jax.data.formats.digits import read_digits
from coaching_jax.training.loading import load_model
from tests.making import COLOURS, flat, tinted, write_data_set
from tests.running import QUICK, assert_same_bits, overrides, rows, run_here, saved_steps, snapshot, stored


def results(workdir):
    return json.loads((workdir / "results.json").read_text())


def test_a_run_leaves_its_config_results_and_checkpoints(trained):
    record = json.loads((trained / "config.json").read_text())
    assert (record["format_version"], record["steps"], record["method"]["name"]) == (2, 60, "coaching")
    assert [record["split"][part] for part in ("labeled", "unlabeled", "validation", "test")] == [40, 1060, 197, 500]
    assert record["split"]["labeled_per_class"] == [4] * 10
    assert {"jax", "flax", "coaching-jax"} <= record["versions"].keys()
    score = results(trained)["test"]
    assert (results(trained)["step"], score["examples"], len(score["recall"])) == (60, 500, 10)
    assert 0.4 < score["top1"] < score["top5"] <= 1
    assert saved_steps(trained) == [20, 40, 60]


def test_metrics_reach_the_log_and_tensorboard(trained):
    last = rows(trained)[-1]
    names = {"h", "baseline", "teacher_entropy", "student_accuracy", "teacher_accuracy", "teacher_validation_top1"}
    assert names | {"steps_per_second", "labeled_top1"} <= last.keys()
    assert len(last["class_shares"]) == 10 and sum(last["class_shares"]) == pytest.approx(1, abs=1e-5)
    assert 0 <= last["data_wait_share"] < 1
    events = EventAccumulator(str(trained)).Reload()
    for name in names:
        assert [(e.step, e.value) for e in events.Scalars(name)] == [
            (r["step"], np.float32(r[name])) for r in rows(trained)
        ]


def test_a_finished_run_is_left_as_it_is(copied):
    before = snapshot(copied)
    assert run_here("train", *QUICK, f"--workdir={copied}").json() == results(copied)
    assert snapshot(copied) == before
    shutil.rmtree(copied / "checkpoints")  # as someone short of space would
    assert "finished already" in run_here("train", *QUICK, f"--workdir={copied}").stderr


def test_config_json_repeats_a_run_and_another_seed_does_not(trained, tmp_path):
    run_here("train", f"--config={trained / 'config.json'}", f"--workdir={tmp_path / 'same'}").json()
    assert_same_bits(trained, tmp_path / "same")
    other = run_here("train", "--config.seed", 1, *QUICK, f"--workdir={tmp_path / 'other'}").json()
    assert other["test"]["loss"] != results(trained)["test"]["loss"]


def test_several_steps_in_a_call_change_nothing(trained, tmp_path):
    run_here("train", *QUICK, *overrides(steps_per_call=7, log_every=25), f"--workdir={tmp_path}").json()
    assert [row["step"] for row in rows(tmp_path)] == [20, 25, 40, 50, 60]
    assert rows(tmp_path)[0]["student_loss"] == pytest.approx(rows(trained)[0]["student_loss"], rel=1e-4)
    assert results(tmp_path)["test"]["loss"] == pytest.approx(results(trained)["test"]["loss"], rel=1e-3)


@pytest.mark.slow
def test_the_feedback_alone_teaches(tmp_path):
    def top1(feedback):
        changes = overrides(steps=1000, method__feedback=feedback)
        return run_here("train", "--config=digits_feedback", *changes, f"--workdir={tmp_path / feedback}").json()

    assert top1("exact")["validation"]["top1"] > 0.7
    assert top1("none")["validation"]["top1"] < 0.3


def test_the_best_weights_on_validation_are_delivered(tmp_path):
    """The rate is so high that the score jumps about."""
    changes = overrides(
        steps=40, eval_every=1, select="best", student__lr=3, student__schedule="constant", student__ema_decay=0
    )
    result = run_here("train", "--config=digits:supervised", *changes, f"--workdir={tmp_path}").json()
    best = max(reversed(rows(tmp_path)), key=lambda row: row["validation_top1"])
    assert best["step"] < 40
    assert (result["step"], result["validation"]["top1"]) == (best["step"], best["validation_top1"])
    assert run_here("evaluate", tmp_path).json() == result["test"]


def test_a_collapse_is_warned_of(tmp_path):
    changes = overrides(
        log_every=10, method__supervised_weight=0, method__feedback="none", method__uda_temperature=0.05
    )
    result = run_here("train", *QUICK, *changes, "--config.teacher.lr=1", f"--workdir={tmp_path}")
    assert max(rows(tmp_path)[-1]["class_shares"]) > 0.9
    assert "pseudo labels have collapsed" in result.stderr


def test_a_profile_is_taken_on_request(trained, tmp_path):
    run_here("train", *QUICK, "--config.profile_steps=3", f"--workdir={tmp_path}").json()
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))
    assert not (trained / "plugins").exists()


def test_pseudo_label_trains_its_teacher_first(tmp_path):
    run_here("train", "--config=digits:pseudo_label", "--config.steps=60", f"--workdir={tmp_path}").json()
    assert run_here("evaluate", f"{tmp_path}:teacher").json() == results(tmp_path / "teacher")["test"]
    assert results(tmp_path)["test"]["top1"] > 0.5


def test_a_frozen_teacher_must_know_the_classes(trained, tmp_path):
    changes = overrides(
        teacher__init=trained, data__path=write_data_set(tmp_path), data__num_labeled=9, data__num_validation=0
    )
    result = run_here("train", "--config=digits:pseudo_label", *changes, f"--workdir={tmp_path / '.run'}")
    result.assert_refused("other classes")


def test_evaluate_repeats_the_runs_scores_and_scores_its_teacher(trained):
    for split in ("validation", "test"):
        assert run_here("evaluate", trained, f"--split={split}").json() == results(trained)[split]
    teacher = run_here("evaluate", f"{trained}:teacher", "--split=validation").json()
    assert teacher["loss"] == pytest.approx(rows(trained)[-1]["teacher_validation_loss"])
    run_here("evaluate", trained, "--image-size=12").assert_refused("image size")


def test_scores_count_every_example_once(trained):
    test = read_digits("test")
    classifier = coaching_jax.load(trained)
    probabilities = classifier.predict_proba(test.pixels)
    right = probabilities.argmax(axis=1) == test.labels
    score = results(trained)["test"]
    assert score["top1"] == right.mean()
    assert score["top5"] == (probabilities.argsort(axis=1)[:, -5:] == test.labels[:, None]).any(axis=1).mean()
    assert score["loss"] == pytest.approx(-np.log(probabilities[np.arange(500), test.labels]).mean(), rel=1e-5)
    assert score["recall"] == {str(digit): right[test.labels == digit].mean() for digit in range(10)}


def test_finetuning_starts_from_the_student_and_leaves_its_run_alone(trained, tmp_path):
    before = snapshot(trained)
    changes = overrides(finetune__steps=20, finetune__lr=0.02)
    tuned = run_here("finetune", trained, f"--workdir={tmp_path}", *changes).json()
    assert rows(tmp_path)[0]["step"] == 0
    assert rows(tmp_path)[0]["validation_loss"] == pytest.approx(results(trained)["validation"]["loss"])
    assert rows(tmp_path)[-1]["step"] == 20
    assert tuned["validation"]["top1"] > results(trained)["validation"]["top1"]
    assert snapshot(trained) == before
    run_here("finetune", trained, f"--workdir={trained}").assert_refused("another --workdir")


@pytest.mark.slow
def test_rounds_hand_the_student_on_and_can_be_moved_and_extended(trained, tmp_path):
    first = tmp_path / "first"
    moved = tmp_path / "moved"
    frozen_teacher = ["--config=digits", "--config.steps=60", "--config.teacher.lr=0"]
    start = [*frozen_teacher, f"--config.teacher.init={trained}"]
    assert run_here("rounds", *start, "--rounds=2", f"--workdir={first}").status == 0
    shutil.move(first, moved)
    before = snapshot(moved / "round_2")
    result = run_here("rounds", *start, "--rounds=3", f"--workdir={moved}")
    assert snapshot(moved / "round_2") == before
    for number, line in enumerate(result.stdout.splitlines()[1:], start=1):
        assert f"{results(moved / f'round_{number}')['test']['top1']:.2%}" in line
        assert json.loads((moved / f"round_{number}/config.json").read_text())["seed"] == number - 1
    assert number == 3
    student = stored(moved / "round_2")
    teacher = stored(moved / "round_3")
    np.testing.assert_array_equal(
        teacher["state/teacher/params/head/kernel"], student["delivered/weights/params/head/kernel"]
    )


def test_rounds_can_finetune_between_them(tmp_path):
    changes = overrides(finetune__between_rounds=True, finetune__steps=20, finetune__lr=0.02)
    assert run_here("rounds", *QUICK, *changes, "--rounds=2", f"--workdir={tmp_path}").status == 0
    second = json.loads((tmp_path / "round_2/config.json").read_text())
    assert second["teacher"]["init"] == str(tmp_path / "round_1/finetune")
    assert (tmp_path / "round_2/finetune/results.json").exists()
    moved = shutil.copytree(tmp_path, tmp_path.with_name("moved rounds"))
    again = run_here("rounds", *QUICK, *changes, "--rounds=2", f"--workdir={moved}")
    assert again.stderr.count("finished already") == 4


def test_python_trains_on_folders_and_predicts(tmp_path):
    """Even with slow averages, the model that a short run delivers is as good as the live one."""
    config = coaching_jax.get_config("cifar10:supervised")
    config.update(steps=45, batch_size=9, log_every=5)
    config.data.update(path=write_data_set(tmp_path / "data"), image_size=8, split="stratified")
    config.data.update(num_labeled=9, num_validation=6)
    config.student.update(arch="cnn4", lr=0.1, dropout=0, bn_decay=0.999, ema_decay=0.999)
    scores = coaching_jax.train(config, tmp_path / "run")
    assert rows(tmp_path / "run")[-1]["student_accuracy"] == 1
    assert scores["test"]["top1"] == 1
    classifier = coaching_jax.load(tmp_path / "run")
    assert classifier.classes == ("blue", "green", "red")
    images = [tmp_path / "data/test/red/000.jpg", np.asarray(tinted(COLOURS["blue"], 7))]
    assert classifier.predict(images) == ["red", "blue"]
    assert classifier.predict(np.asarray(tinted(COLOURS["green"], 7))) == ["green"]
    with pytest.raises(ValueError, match="uint8"):
        classifier.predict([np.zeros((8, 8, 3))])
    shutil.rmtree(tmp_path / "data/test/blue")
    score = run_here("evaluate", tmp_path / "run", f"--test={tmp_path / 'data/test'}").json()
    assert score["recall"] == {"green": 1, "red": 1}


@pytest.mark.slow
@pytest.mark.parametrize("role", ["", ":teacher"])
def test_fixres_trains_the_last_layer_and_the_statistics_at_the_new_size(role, tmp_path):
    networks = overrides(student__arch="poolnet2", teacher__arch="poolnet4", steps=3, augment__ops="none")
    run_here("train", "--config=digits", *networks, f"--workdir={tmp_path / 'run'}").json()
    recipe = overrides(finetune__fixres=True, finetune__image_size=12, finetune__steps=3, select="last")
    run_here("finetune", f"{tmp_path / 'run'}{role}", *recipe, f"--workdir={tmp_path / 'tuned'}").json()
    before = load_model(f"{tmp_path / 'run'}{role}")
    after = load_model(str(tmp_path / "tuned"))
    np.testing.assert_array_equal(*(flat(model.weights["params"]["backbone"]) for model in (before, after)))
    assert not np.array_equal(*(flat(model.weights["params"]["head"]) for model in (before, after)))
    assert not np.array_equal(*(flat(model.weights["batch_stats"]) for model in (before, after)))
    assert (before.framing.size, after.framing.size) == (8, 12)


def test_on_a_terminal_a_run_ends_in_words_and_its_next_command_works(copied, monkeypatch, capsys):
    monkeypatch.chdir(copied.parent)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["train", *QUICK, f"--workdir={copied.name}"]) == 0
    lines = capsys.readouterr().out.splitlines()
    top1 = json.loads((copied / "results.json").read_text())["test"]["top1"]
    assert len(lines) < 8 and f"{top1:.1%} right, of 500 images" in lines[2]
    assert shlex.split(lines[-2], comments=True) == ["coaching", "report", copied.name]
