"""`distill`, and a `fit` of whole networks, leave out the default augmentations that would change the class."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from coaching_jax.apps.fit.recipe import fit_request
from coaching_jax.apps.invariance import LabelJudge, ModelJudge, with_safe_augmentation
from coaching_jax.data.table import ImageTable
from tests.apps.fit_files import stored
from tests.making import COLOURS, tinted
from tests.running import overrides, run_here

ONLY_THE_FLIP = {"augment__ops": "none", "augment__crop": 0, "augment__cutout": 0}


def arrow(side, seed):
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (32, 32), tuple(random.integers(220, 256, 3)))
    corners = np.array([(-12, -2), (0, -2), (0, -11), (12, 0), (0, 11), (0, 2), (-12, 2)])
    points = corners * (1 if side == "right" else -1) * random.uniform(0.8, 1.1, 2) + random.uniform(14, 18, 2)
    ImageDraw.Draw(image).polygon(points.ravel().tolist(), tuple(random.integers(0, 40, 3)))
    return image


def roast(level, seed):
    noise = np.random.default_rng(seed).normal(0, 8, (32, 32, 1))
    return Image.fromarray(np.uint8(int(level) * np.array([1, 0.7, 0.5]) + noise))


def colour(name, seed):
    return tinted(COLOURS[name], seed)


@pytest.fixture(scope="module")
def arrows(tmp_path_factory):
    """The flags that name folders of arrows."""
    root = tmp_path_factory.mktemp("arrows")
    seeds = iter(range(1000))
    for part, count in (("labeled", 6), ("unlabeled", 15), ("test", 8)):
        for side in ("left", "right"):
            (root / part / side).mkdir(parents=True)
            for index in range(count):
                arrow(side, next(seeds)).save(root / part / side / f"{index}.png")
    return {part: f"--{part}={root / part}" for part in ("labeled", "unlabeled", "test")}


def decided_from_labels(draw, classes, count=12, **typed):
    request = fit_request({"student.init": "none"} | {key.replace("__", "."): value for key, value in typed.items()})
    names = [name for name in classes for _ in range(count)]
    table = ImageTable.of_list("drawn", [np.asarray(draw(name, seed)) for seed, name in enumerate(names)], names)
    rows = np.arange(len(table))
    judge = LabelJudge(request.settings.data.training_framing(3), table, rows)
    return request.settings, *with_safe_augmentation(request.settings, request.typed, judge)


@pytest.mark.slow
def test_only_what_changes_the_class_is_left_out():
    before, after, left_out = decided_from_labels(colour, COLOURS)
    assert after == before and left_out == []

    _, after, left_out = decided_from_labels(arrow, ["left", "right"])
    assert left_out == ["flip"] and not after.augment.flip
    assert after.student.arch == after.teacher.arch == "quicknet64"

    before, after, left_out = decided_from_labels(roast, ["120", "128"], count=24)
    assert left_out == ["brightness"] and after.augment.ops == "color,contrast" and after.student == before.student


@pytest.mark.parametrize("count", [1, 2, 4])
def test_arrows_are_not_mirrored_however_few_the_labels(count):
    _, after, left_out = decided_from_labels(arrow, ["left", "right"], count, **ONLY_THE_FLIP)
    assert left_out == ["flip"] and not after.augment.flip


def test_a_key_that_the_user_sets_wins():
    before, after, _ = decided_from_labels(arrow, ["left", "right"], augment__flip=True, **ONLY_THE_FLIP)
    assert after == before
    _, after, _ = decided_from_labels(colour, COLOURS, augment__flip=False, **ONLY_THE_FLIP)
    assert after.student.arch == "quicknet64"  # which no longer averages over a flip


@pytest.mark.slow
def test_a_student_of_arrows_matches_its_teacher_and_resumes_as_it_began(arrows, fit, tmp_path):
    labeled, *others = arrows.values()
    assert fit(labeled.partition("=")[2], tmp_path / "fit", *others).status == 0
    student = tmp_path / "student"
    small = overrides(student__arch="mlp16", student__image_size=16, steps=40, checkpoint_every=20)
    words = ["distill", tmp_path / "fit", f"--workdir={student}", *small]
    assert "change the class of these images: flip." in run_here(*words).stderr
    record = stored(student, "config.json")
    assert record["fit"]["unsafe_augmentations"] == ["flip"] and not record["augment"]["flip"]
    verdict = stored(student, "results.json")["verdict"]
    assert verdict["top1"] >= verdict["teacher"]["top1"] > 0.85

    model = (student / "model.safetensors").read_bytes()
    (student / "results.json").unlink()
    shutil.rmtree(student / "checkpoints/40")
    assert "Resuming from step 20" in run_here(*words).stderr
    assert (student / "model.safetensors").read_bytes() == model


@pytest.mark.slow
@pytest.mark.parametrize(("key", "sees_sides"), [("freeze", True), ("freeze", False), ("init", False)])
def test_a_fit_of_whole_networks_never_flips_arrows(key, sees_sides, arrows, small, tmp_path, monkeypatch):
    def stop(settings, *_, **__):
        raise KeyboardInterrupt(trained.append(settings))

    trained = []
    monkeypatch.setattr("coaching_jax.apps.fit.networks.train", stop)
    if not sees_sides:
        monkeypatch.setattr(ModelJudge, "is_right", lambda judge, _: np.ones(len(judge.labels), bool))
    backbone = small if key == "freeze" else []
    words = [
        arrows["labeled"],
        arrows["unlabeled"],
        *backbone,
        f"--config.student.{key}=none",
        "--config.augment.ops=none",
    ]
    logs = [run_here("fit", *words, f"--workdir={tmp_path}").stderr for _ in range(2)]
    assert ["change the class of these images: flip." in log for log in logs] == [True, False]
    assert trained[0] == trained[1] and not trained[0].augment.flip and "mirrored" not in trained[0].student.arch
    assert stored(tmp_path, "config.json")["fit"]["unsafe_augmentations"] == ["flip"]
