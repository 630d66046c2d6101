"""A network, a method and a source of the user's own, and the rule that a stored name is imported only on trust."""

import dataclasses
import json
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
from flax import linen as nn

import coaching_jax
from coaching_jax.experiment.configuration import load_settings, request_of_program
from coaching_jax.extend import Method
from coaching_jax.support.import_paths import is_import_path
from tests.making import builder_of, first_state, raw_batch, shipped_step, write_classes
from tests.running import assert_same_bits, overrides, rows, run_here, snapshot

MINE = """
import dataclasses
import numpy as np
from flax import linen as nn
from coaching_jax import extend

class Net(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(self.width, (3, 3))(images)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.999)(x)
        x = nn.Conv(self.width, (3, 3), feature_group_count=2, kernel_dilation=2)(nn.relu(x))
        return nn.Dropout(0.1, deterministic=not train)(x.reshape(x.shape[0], -1))

class ByLength(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(4)(images.reshape(len(images), -1))

class Maps(nn.Module):
    def __call__(self, images):
        return images

@dataclasses.dataclass(frozen=True)
class Sharp(extend.Method):
    entropy_weight: float = 0.1
    views = ("labeled", "weak")

    def step(self, state, batch, key):
        def loss(logits):
            supervised = extend.supervised_loss(state.student, logits, batch)
            if self.entropy_weight:
                return supervised + self.entropy_weight * extend.entropy(logits["weak"])
            return supervised

        state, metrics, _ = extend.train_student(state, batch, self.views, key, loss)
        return state, metrics | {"mine": metrics["student_loss"]}

def stripes():
    labels = np.arange(60) % 2
    images = np.random.default_rng(0).integers(0, 60, (60, 8, 8), np.uint8)
    images[labels == 1, ::2] += 150
    return {"images": images[:50], "labels": labels[:50], "test_images": images[50:], "test_labels": labels[50:]}
"""
OWN = [
    "--config=digits:supervised",
    *overrides(student__arch="mine:Net", method__name="mine:Sharp", data__name="mine:stripes"),
    *overrides(method__entropy_weight=0.2, data__num_labeled=10, data__num_validation=0),
    *overrides(steps=30, checkpoint_every=15, augment__ops="none"),
]
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 1), np.uint8)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "mine.py").write_text(MINE)
    return folder


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


@pytest.fixture
def run(home):
    assert run_here("train", *OWN, f"--workdir={home / 'run'}").json()["test"]["top1"] == 1
    return home / "run"


def test_it_resumes_evaluates_predicts_and_exports(run, tmp_path):
    assert rows(run)[-1]["mine"] == rows(run)[-1]["student_loss"]
    shutil.rmtree(shutil.copytree(run, tmp_path / "resumed") / "checkpoints/30")
    assert "Resuming from step 15" in run_here("train", *OWN, f"--workdir={tmp_path / 'resumed'}").stderr
    assert_same_bits(run, tmp_path / "resumed")
    assert run_here("evaluate", run, "--trust-code").json() == json.loads((run / "results.json").read_text())["test"]
    assert run_here("predict", run, write_classes(tmp_path / "photos", 1), "--trust-code").stdout.count("\n") == 4

    expected = coaching_jax.load(run, trust_code=True).predict_proba(IMAGES)
    for format in ("safetensors", "onnx"):
        run_here("export", run, "--trust-code", f"--format={format}", f"--output={tmp_path / format}").json()
    stored = coaching_jax.load(tmp_path / "safetensors", trust_code=True)
    np.testing.assert_array_equal(stored.predict_proba(IMAGES), expected)
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "onnx").run(None, {"images": IMAGES})
    np.testing.assert_allclose(theirs, expected, atol=1e-5)


@pytest.mark.slow
def test_a_network_that_asks_for_the_batchs_length_exports_to_savedmodel(tmp_path):
    from coaching_jax.data.tf import tf

    words = overrides(student__arch="mine:ByLength", steps=2, augment__ops="none", remat=True)
    run_here("train", "--config=digits:supervised", *words, f"--workdir={tmp_path / 'run'}").json()
    export = ["export", tmp_path / "run", "--trust-code", f"--output={tmp_path / 'model'}"]
    run_here(*export, "--format=onnx").assert_refused("--format=savedmodel")
    run_here(*export, "--format=savedmodel").json()
    signature = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    assert signature.structured_outputs["probabilities"].shape.as_list() == [None, 10]


def test_no_command_imports_what_a_stored_file_names_without_trust(run, tmp_path, monkeypatch):
    model, photos, new = tmp_path / "model", write_classes(tmp_path / "photos", 1), f"--workdir={tmp_path / 'new'}"
    run_here("export", run, "--trust-code", "--format=safetensors", f"--output={model}").json()
    study = ["tune", *OWN, "--config.data.num_validation=10", "--trials=1", "--trial-steps=1"]
    run_here(*study, f"--workdir={tmp_path / 'study'}").json()
    monkeypatch.delitem(sys.modules, "mine")
    before = snapshot(run)
    for words in (
        ["evaluate", run],
        ["predict", model, photos],
        ["export", run, "--format=onnx", f"--output={tmp_path / 'onnx'}"],
        ["finetune", run, new],
        ["config", run / "config.json"],
        ["train", "--config=digits", f"--workdir={run}"],
        ["train", f"--config={tmp_path / 'study/best_config.json'}", new],
        ["train", "--config=digits", f"--config.teacher.init={run}", new],
        ["tune", "--config=digits", "--trials=2", f"--workdir={tmp_path / 'study'}"],
        ["fit", f"--labeled={photos}", f"--config.student.init={model}", new],
    ):
        run_here(*words).assert_refused("mine:Net", "--trust-code")
    assert "--trust-code" in run_here("report", run, f"--output={tmp_path / 'report.html'}").stderr
    with pytest.raises(ValueError, match="trust_code=True"):
        coaching_jax.load(run)
    assert "mine" not in sys.modules and snapshot(run) == before


def test_python_passes_the_objects(tmp_path):
    class Local(nn.Module):
        width: int = 2

        @nn.compact
        def __call__(self, x, train=False):
            return nn.Dense(self.width)(x.mean(axis=1)[..., 0])

    def source():
        return IMAGES, [0, 1, -1]

    config = coaching_jax.get_config("digits")
    config.update(steps=2)
    config.student.arch, config.teacher.arch, config.augment.ops = Local, Local(width=3), "none"
    config.data.update(name=source, num_labeled="all", num_validation=0)
    coaching_jax.train(config, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["teacher"]["arch"].endswith("Local(width=3)")
    assert coaching_jax.load(f"{tmp_path}:teacher", trust_code=True).predict_proba(IMAGES).shape == (3, 2)
    config.teacher.arch = Local(width=np.tanh)
    with pytest.raises(ValueError, match="numbers, text or tuples"):
        coaching_jax.train(config, tmp_path)


def test_batch_norm_of_the_users_own_is_averaged_once():
    settings = load_settings("digits:supervised", {"student.arch": "mine:Net", "augment.ops": "none"})
    state, _ = shipped_step(settings)(first_state(builder_of(settings)), raw_batch(settings))
    (statistics,) = state.student.batch_stats["backbone"]["module"].values()
    assert (abs(statistics["var"] - 1) > 0.1).all()  # at its own momentum, it would have moved by 0.001


def test_changing_the_method_keeps_what_was_chosen_and_drops_the_rest(tmp_path):
    def changed(name):
        config = coaching_jax.get_config("digits")
        config.method.name = name
        return config

    plain = coaching_jax.get_config("digits").to_dict()
    plain["method"]["name"] = "uda"
    (tmp_path / "edited.json").write_text(json.dumps(plain))
    (tmp_path / "digits.json").write_text(run_here("config", "digits").stdout)
    uda = request_of_program(changed("uda").to_dict(), {}).settings
    assert (uda.method_name, uda.method.uda_weight, uda.student.lr) == ("uda", 1.6, 0.115)
    assert uda == request_of_program(plain, {}).settings == load_settings(str(tmp_path / "edited.json"))
    assert uda == load_settings(str(tmp_path / "digits.json"), {"method.name": "uda"})
    assert changed("mine:Sharp").method.to_dict() == {"name": "mine:Sharp", "entropy_weight": 0.1}
    with pytest.raises(AttributeError, match="feedback"):
        changed("uda").method.feedback = "exact"


class Undecorated(Method):
    views = ("labeled",)
    step = None
    weight: float = 1.0


@dataclasses.dataclass(frozen=True)
class Listed(Undecorated):
    weight: tuple = ()


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("student.arch", "mien:Net", "No module named 'mien'"),
        ("student.arch", "mine:Nte", "no attribute 'Nte'"),
        ("student.arch", "mine:Net(depth=3)", "could not be built"),
        ("student.arch", "mine:stripes", "must be a flax.linen.Module"),
        ("student.arch", "mine:Maps", "one vector of features"),
        ("method.name", "mine:Net", "subclass of coaching_jax.extend.Method"),
        ("method.name", "coaching_jax.extend:Method", "needs `views`, `step`"),
        ("method.name", f"{__name__}:Undecorated", "@dataclasses.dataclass"),
        ("method.name", f"{__name__}:Listed", "bool, int, float"),
        ("data.name", "mine:np", "must be a function"),
    ],
)
def test_a_mistake_in_it_is_named(key, name, message, tmp_path):
    run_here("train", "--config=digits", f"--config.{key}={name}", f"--workdir={tmp_path}").assert_refused(message)
    assert snapshot(tmp_path) == {}


def test_the_names_of_tfds_are_no_import_paths():
    assert not any(map(is_import_path, ["cifar10:3.0.2", "mnist:3.*.*", "food101/a:2.0.0", "huggingface:mnist"]))
    assert is_import_path("my.module:Outer.Inner")


@pytest.mark.slow
def test_a_teacher_and_a_student_may_see_different_sizes(tmp_path):
    words = overrides(steps=30, teacher__image_size=12, student__image_size=6, augment__ops="none")
    results = run_here("train", "--config=digits", *words, f"--workdir={tmp_path}").json()
    for role, size in (("", 6), (":teacher", 12)):
        exported = run_here("export", f"{tmp_path}{role}", "--format=safetensors", f"--output={tmp_path}/{size}").json()
        assert exported["input"] == ["batch", size, size, 1]
    assert run_here("evaluate", tmp_path).json()["loss"] == pytest.approx(results["test"]["loss"], rel=0.03)


@dataclasses.dataclass(frozen=True)
class Varied(coaching_jax.extend.Coaching):
    """Coaching with one more term for each network."""

    shrink_weight: coaching_jax.extend.Traced[float] = 0.0

    def student_loss(self, state, batch, pseudo_labels, logits, features):
        terms = super().student_loss(state, batch, pseudo_labels, logits, features)
        return terms | {"shrink": self.shrink_weight * sum((view**2).mean() for view in features.values())}

    def teacher_loss(self, state, batch, logits):
        return super().teacher_loss(state, batch, logits) | {
            "shrink": self.shrink_weight * (logits["weak"] ** 2).mean()
        }


@pytest.mark.slow
def test_coaching_can_be_varied_with_terms_on_logits_and_features(tmp_path):
    def train(name, **method):
        config = coaching_jax.get_config("digits")
        config.update_from_flattened_dict({"student.arch": "mlp8", "teacher.arch": "mlp8", "augment.ops": "none"})
        config.update(steps=60, log_every=10)
        if method:
            config.method.name = Varied
            config.method.update(method)
        coaching_jax.train(config, tmp_path / name)
        return rows(tmp_path / name)[-1]

    plain, weak, strong = train("plain"), train("weak", shrink_weight=1e-9), train("strong", shrink_weight=1.0)
    assert weak["validation_loss"] == pytest.approx(plain["validation_loss"], rel=1e-4)
    for role in ("student", "teacher"):
        assert strong[f"{role}_shrink_loss"] < 0.5 * 1e9 * weak[f"{role}_shrink_loss"]
