"""An NNX network, an optimizer, a schedule, an operation and a metric writer of the user's own, in whole runs."""

import functools
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import onnxruntime
import optax
import pytest
from flax import nnx

import coaching_jax
from coaching_jax.augment.random_augment import RandomAugment, operation_names
from coaching_jax.experiment.configuration import load_settings, request_of_program
from coaching_jax.support.git import code_commit
from coaching_jax.support.import_paths import resolve, trusting
from coaching_jax.training.logs import Logs
from coaching_jax.training.run_directory import RunDirectory
from tests.making import builder_of, first_state, flat, raw_batch, shipped_step, write_classes
from tests.running import assert_same_bits, overrides, rows, run_here, snapshot

OURS = """
import jax, jax.numpy as jnp, optax
from flax import nnx

class Net(nnx.Module):
    def __init__(self, width=8, *, dtype, rngs):
        self.layers = nnx.Sequential(
            nnx.Conv(1, width, (3, 3), strides=2, use_bias=False, dtype=dtype, rngs=rngs),
            nnx.BatchNorm(width, momentum=0.999, dtype=dtype, rngs=rngs),
            nnx.Dropout(0.2, rngs=rngs),
        )
        self.gain = jnp.full(width, 2.0)

    def __call__(self, images):
        return (self.gain * self.layers(images)).reshape(images.shape[0], -1)

class Counting(nnx.Module):
    def __init__(self, rngs):
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, images):
        self.calls[...] += 1
        return images.mean(axis=(1, 2))

def awkward(learning_rate):
    # Its state holds a typed key, bfloat16, an empty array and the weights themselves.
    keeping = optax.GradientTransformation(lambda params: (jnp.zeros((0, 3)), params), lambda g, state, _: (g, state))
    adam = optax.adam(learning_rate, eps_root=1e-16, mu_dtype=jnp.bfloat16)
    return optax.chain(optax.add_noise(1e-6, 0.5, jax.random.key(1)), keeping, adam)

def deaf(learning_rate):
    return optax.sgd(0.1)

def halving(step, steps):
    return jnp.where(step < steps // 2, 1.0, 0.5)

def branching(step, steps):
    return 1.0 if step < 5 else 0.1

def sinking(step, steps):
    return 1 - 2 * step / steps

def noise(image, level, key, size=20, axes=()):
    return image + size * level * jax.random.normal(key, image.shape)

def cropping(image, level, key):
    return image[1:]
"""
WRITERS = """
import json, pathlib

class Lines:
    def __init__(self, workdir):
        self.file = pathlib.Path(workdir + ".lines").open("a")

    def write_scalars(self, step, scalars):
        print(json.dumps({"step": step, **scalars}), file=self.file)

    def close(self):
        self.file.close()

class Down:
    def __init__(self):
        raise ConnectionError("no route")

    def write_scalars(self, step, scalars): ...
"""
OWN = {
    "student.arch": "ours:Net",
    "student.optimizer": "ours:awkward",
    "teacher.schedule": "ours:halving",
    "augment.ops": "posterize, ours:noise(size=9, axes=(1, 2))",
}
WORDS = ["--config=digits", *overrides(**OWN, student__lr=0.02, teacher__arch="mlp32", method__feedback="exact")]
WORDS += overrides(steps=40, checkpoint_every=20, log_every=10, teacher__warmup_steps=0, teacher__lr=0.1)
PLAIN = ["--config=digits:supervised", *overrides(steps=4, log_every=1, checkpoint_every=2, augment__ops="none")]
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 1), np.uint8)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    (folder / "ours.py").write_text(OURS)
    (folder / "writers.py").write_text(WRITERS)
    return folder


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


@pytest.mark.slow
def test_they_train_resume_evaluate_export_and_are_finetuned(tmp_path):
    run = tmp_path / "run"
    result = run_here("train", *WORDS, f"--workdir={run}")
    assert result.json()["test"]["top1"] > 0.4
    assert "does not get student.momentum=0.9" in result.stderr and "is decoupled" in result.stderr
    assert [row["teacher_lr"] for row in rows(run)] == pytest.approx([0.1, 0.1, 0.05, 0.05])
    shutil.rmtree(shutil.copytree(run, tmp_path / "resumed") / "checkpoints/40")
    assert "Resuming from step 20" in run_here("train", *WORDS, f"--workdir={tmp_path / 'resumed'}").stderr
    assert_same_bits(run, tmp_path / "resumed")
    assert run_here("evaluate", run, "--trust-code").json() == result.json()["test"]

    expected = coaching_jax.load(run, trust_code=True).predict_proba(IMAGES)
    for format in ("safetensors", "onnx", "savedmodel"):  # each is checked against the model as it is written
        run_here("export", run, "--trust-code", f"--format={format}", f"--output={tmp_path / format}").json()
    stored = coaching_jax.load(tmp_path / "safetensors", trust_code=True)
    np.testing.assert_array_equal(stored.predict_proba(IMAGES), expected)
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "onnx").run(None, {"images": IMAGES})
    np.testing.assert_allclose(theirs, expected, atol=1e-5)

    run_here("finetune", run, "--trust-code", "--config.finetune.steps=2", f"--workdir={tmp_path / 'fine'}").json()
    fine = json.loads((tmp_path / "fine/config.json").read_text())["student"]
    assert (fine["optimizer"], fine["schedule"]) == ("ours:awkward", "constant")


@pytest.mark.parametrize("key", OWN)
def test_a_stored_name_is_imported_only_on_trust(key, copied, monkeypatch):
    record = json.loads((copied / "config.json").read_text())
    section, name = key.split(".")
    record[section][name] = OWN[key]
    (copied / "config.json").write_text(json.dumps(record))
    monkeypatch.delitem(sys.modules, "ours", raising=False)
    for words in (["evaluate", copied], ["config", copied / "config.json"]):
        run_here(*words).assert_refused("ours:", "--trust-code")
    assert "ours" not in sys.modules
    assert run_here("config", copied / "config.json", "--trust-code").json()[section][name] == OWN[key]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"student.optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"student.optimizer": "optax:adam(b3=1)"}, "a function of (learning_rate)"),
        ({"student.optimizer": "builtins:repr"}, "must return an Optax transformation"),
        ({"teacher.optimizer": "optax:lbfgs"}, "optax:lbfgs failed"),
        ({"student.optimizer": "optax:sgd", "student.momentum": 0.6}, "would not reach"),
        ({"student.optimizer": "optax:lion", "method.feedback": "exact"}, "derivative of zero"),
        ({"student.schedule": "ours:deaf"}, "a function of (step, steps)"),
        ({"student.schedule": "ours:branching"}, "ours:branching failed"),
        ({"student.schedule": "ours:sinking"}, "a factor of 0 or more"),
        ({"augment.ops": "all,ours:halving"}, "a function of (image, level, key)"),
        ({"augment.ops": "ours:cropping"}, "must keep an image's shape"),
        ({"student.arch": "ours:Net(depth=2)"}, "unexpected keyword argument 'depth'"),
        ({"student.arch": "ours:Counting"}, "changes calls"),
        ({"metric_writer": "wandb"}, "module:Name"),
        ({"metric_writer": "writers:Lnies"}, "could not be imported"),
        ({"metric_writer": "fractions:Fraction"}, "write_scalars"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(keys, message, tmp_path):
    run_here("train", "--config=digits", *overrides(**keys), f"--workdir={tmp_path}").assert_refused(message)
    assert snapshot(tmp_path) == {}


@pytest.mark.slow
def test_the_other_commands_refuse_before_they_write(fit, tmp_path):
    lion = overrides(student__optimizer="optax:lion")
    new = f"--workdir={tmp_path / 'new'}"
    arms = "--methods=supervised,coaching"
    run_here("compare", "--config=digits", arms, *lion, "--seeds=1", new).assert_refused("derivative of zero")
    run_here("tune", "--config=digits", *lion, "--trials=1", new).assert_refused("derivative of zero")
    fit(write_classes(tmp_path / "photos", 3), tmp_path / "new", *lion).assert_refused("derivative of zero")
    assert snapshot(tmp_path / "new") == {}
    with pytest.raises(ValueError, match="derivative of zero"):
        coaching_jax.sklearn.CoachingClassifier(config={"student.optimizer": optax.lion}).fit(np.eye(6), [0, 1, -1] * 2)


def test_only_the_first_process_builds_a_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    with Logs(RunDirectory.at(tmp_path / "run"), 0, 1, [], [], "writers:Lines") as logs:
        logs.write({"step": 1})
    assert snapshot(tmp_path) == {}


def test_an_optimizer_that_ignores_the_rate_is_warned_of(caplog):
    builder = builder_of(load_settings("digits:supervised", {"student.optimizer": "ours:deaf"}))
    builder.first_state(builder.random_weights())
    assert "student.lr and student.schedule do not reach it" in caplog.text


def test_python_passes_the_objects():
    config = coaching_jax.get_config("digits")
    config.student.update(optimizer=functools.partial(optax.sgd, momentum=0.5), schedule=resolve("ours:halving")[0])
    config.augment.ops = ["svhn", resolve("ours:noise")[0]]
    settings = request_of_program(config.to_dict(), {}).settings
    assert resolve(settings.student.optimizer) == (optax.sgd, {"momentum": 0.5})
    assert (settings.student.schedule, settings.augment.ops) == ("ours:halving", "svhn,ours:noise")
    config.student.arch = nnx.Dropout(0.5)
    with pytest.raises(ValueError, match="Give the class"):
        request_of_program(config.to_dict(), {})


def test_a_function_that_is_defined_again_is_compiled_again(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))  # or later tests would compile again too
    for expected in (0, 1):

        def constant(step, steps):
            return 1.0

        for _ in range(2):
            load_settings("digits", {"student.schedule": constant})
        assert len(cleared) == expected


def test_an_nnx_network_drops_out_in_training_and_its_batch_norm_is_averaged_once():
    settings = load_settings("digits:supervised", {"student.arch": "ours:Net", "augment.ops": "none", "remat": True})
    state, raw = first_state(builder_of(settings, channels=1)), raw_batch(settings, channels=1)
    student = state.student.replace(constants=jax.tree.map(lambda x: x + 1, state.student.constants))
    features = jax.jit(lambda key: student.forward({"weak": raw.labeled / 255}, key).features["weak"])
    dropped = [np.asarray(features(jax.random.PRNGKey(seed))) == 0 for seed in range(2)]
    assert dropped[0].mean() == pytest.approx(0.2, abs=0.05) and (dropped[0] != dropped[1]).any()
    state, _ = shipped_step(settings)(state, raw)
    assert (abs(flat(state.student.batch_stats)[-8:] - 1) > 0.1).all()  # the variances


@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_an_own_operation_has_a_key_for_each_image_and_gives_whole_pixels(platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda examples, **branches: branches[platform](examples))
    policy = RandomAugment(operation_names("ours:noise(size=30)"), num_ops=1, prob=1.0, min_magnitude=20, magnitude=20)
    images = np.asarray(jax.jit(policy)(np.full((4, 16, 16, 3), 190, np.float32), jax.random.PRNGKey(0), 0))
    assert len({image.tobytes() for image in images}) == 4
    assert (images == images.round()).all() and images.max() == 255
    assert images.std() == pytest.approx(30, rel=0.1)  # at a level of 1, and not of 2


def test_a_writer_gets_every_row_may_change_and_is_needed_by_nothing(tmp_path, monkeypatch):
    run = tmp_path / "run"
    run_here("train", *PLAIN, "--config.metric_writer=writers:Lines", f"--workdir={run}").json()
    assert [json.loads(line) for line in (tmp_path / "run.lines").read_text().splitlines()] == rows(run)

    shutil.rmtree(run / "checkpoints/4")
    resumed = run_here("train", *PLAIN, "--config.metric_writer=writers:Down", f"--workdir={run}")
    assert resumed.json() and resumed.stderr.count("no route") == 1 and len(rows(run)) == 4

    monkeypatch.delitem(sys.modules, "writers")
    for trust in ([], ["--trust-code"]):
        assert run_here("evaluate", run, *trust).json() == resumed.json()["test"]
    again = run_here("train", f"--config={run / 'config.json'}", f"--workdir={tmp_path / 'again'}")
    assert again.json() and "Leaving out the metric_writer" in again.stderr and "writers" not in sys.modules
    assert run_here("config", run / "config.json", "--trust-code").json()["metric_writer"] == "writers:Lines"


@pytest.mark.parametrize(("pause", "expected"), [(0, [1, 2, 3, 4]), (1e15, [1, 2])])
def test_a_writer_from_python_is_tried_again_after_a_pause_and_is_left_open(pause, expected, tmp_path, monkeypatch):
    calls = []

    class Flaky:
        def write_scalars(self, step, scalars):
            calls.append(step)
            if step == 2:
                raise TimeoutError

        def close(self):
            calls.append("close")

    monkeypatch.setattr("coaching_jax.training.tracker._PAUSE_FACTOR", pause)
    config = coaching_jax.get_config("digits:supervised")
    config.update(steps=4, log_every=1, metric_writer=Flaky())
    config.augment.ops = "none"
    coaching_jax.train(config, tmp_path)
    assert calls == expected
    assert run_here("config", tmp_path / "config.json", "--trust-code").json()["metric_writer"] == ""


def test_a_run_records_the_commit_of_the_users_code(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *words], cwd=project, text=True).strip()

    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    (project / "committed.py").write_text("name = 1")
    git("init", "-q")
    assert code_commit() is None
    git("add", ".")
    git("commit", "-qm", "First")
    clean = {"commit": git("rev-parse", "HEAD"), "dirty": False}
    run_here("train", *PLAIN, "--workdir=run").json()
    assert json.loads((project / "run/config.json").read_text())["code"] == clean == code_commit()

    (project / "new.py").touch()
    assert code_commit()["dirty"]
    (project / "new.py").unlink()
    (project / "committed.py").write_text("name = 2")
    assert "finished already" in run_here("train", *PLAIN, "--workdir=run").stderr
    with trusting(False):
        resolve("committed:name")
        monkeypatch.chdir(tmp_path)
        assert code_commit() == clean | {"dirty": True}
    assert code_commit() is None
