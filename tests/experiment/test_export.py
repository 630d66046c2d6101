"""Each export, in its own runtime and without this package, predicts as `coaching predict` does."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import linen as nn

import coaching_jax
from coaching_jax.data.settings import Framing
from coaching_jax.experiment.export import onnx_model, verification
from coaching_jax.experiment.export.onnx_model import encode_onnx
from coaching_jax.inference.novelty import ReferenceFeatures
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.models import Network, initial_weights, make_backbone
from coaching_jax.models.own import name_of_network
from tests.making import photo
from tests.running import run_here

# As docs/fit.md says, with the resizing that the export states.
_PROGRAM = """
import json, sys
sys.modules.update(coaching_jax=None, jax=None, flax=None)
import numpy as np
from PIL import Image

format, model, *files = sys.argv[1:]
images = np.stack([Image.open(file).resize((28, 28), Image.BICUBIC) for file in files])
if format == "onnx":
    import onnxruntime
    session = onnxruntime.InferenceSession(model)
    about = session.get_modelmeta().custom_metadata_map
    classes, resizing = json.loads(about["classes"]), about["resizing"]
    probabilities, novelty = session.run(None, {"images": images})
else:
    import tensorflow as tf
    loaded = tf.saved_model.load(model)
    about = loaded.signatures["about"]()
    classes, resizing = [name.decode() for name in about["classes"].numpy()], about["resizing"].numpy().decode()
    outputs = loaded.signatures["serving_default"](images=tf.constant(images))
    probabilities, novelty = outputs["probabilities"].numpy(), outputs["novelty"].numpy()
print(json.dumps([resizing, [dict(zip(classes, row.tolist())) for row in probabilities], novelty.tolist()]))
"""


@pytest.mark.parametrize("format", ["onnx", pytest.param("savedmodel", marks=pytest.mark.slow)])
def test_another_runtime_gives_the_same_predictions(format, fitted, tmp_path):
    output = tmp_path / "my modèle"
    photo(size=(24, 20)).save(tmp_path / "stranger.png")
    files = [tmp_path / "stranger.png", *sorted(fitted.parent.glob("*/*/000.jpg"))]  # some are in the model's sample
    printed = run_here("export", fitted, f"--format={format}", f"--output={output}").json()
    assert printed["input"][1:] == [28, 28, 3] and printed["megabytes"] > 0.3
    assert (printed["compared_on"], printed["agreement"]) == ("12 test images", 1)
    assert printed["outputs"] == ["probabilities", "novelty"] and printed["largest_novelty_difference"] < 1e-3
    command = [sys.executable, "-c", _PROGRAM, format, output, *files]
    environment = os.environ | {"XLA_FLAGS": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    resizing, theirs, novelties = json.loads(result.stdout)
    assert "28x28" in resizing and "BICUBIC" in resizing
    ours = list(csv.DictReader(io.StringIO(run_here("predict", fitted, *files, "--top=3", "--unknown").stdout)))
    assert novelties == pytest.approx([float(row["novelty"]) for row in ours], abs=1e-3) and novelties[0] > 1
    for row, probabilities in zip(ours, theirs, strict=True):
        expected = {row[f"label{rank}"]: float(row[f"confidence{rank}"]) for rank in ("", "_2", "_3")}
        assert probabilities == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch",
    [
        "wrn10_2",
        "resnet18_pca5",
        "poolnet4",
        "quicknet4_mirrored",
        "cnn4",
        "mlp8",
        pytest.param("mobilenetv3_small", marks=pytest.mark.slow),
    ],
)
def test_every_family_of_networks_translates_to_onnx(arch):
    random = np.random.default_rng(0)
    network = Network(make_backbone(arch), 3)

    def made_up(path, shape):
        if path[-1].key == "scale" and arch.startswith("mobile"):  # or its gates would leave nothing of the image
            return np.full(shape.shape, 1.6, np.float32)
        if path[-1].key in ("var", "pixel_std", "scale"):
            return np.float32(random.uniform(0.5, 1.5, shape.shape))
        return np.float32(random.normal(0, max(9, np.prod(shape.shape[:-1])) ** -0.5, shape.shape))

    weights = jax.tree.map_with_path(made_up, initial_weights.eval_shape(network, jax.random.key(0), 18, 1))
    exported = encode_onnx(StoredModel(arch, arch, ("a", "b", "c"), Framing(18, channels=1), weights))
    onnx.checker.check_model(exported, full_check=True)
    images = random.integers(0, 256, (3, 18, 18, 1), np.uint8)
    (theirs,) = onnxruntime.InferenceSession(exported).run(None, {"images": images})
    assert theirs.std(axis=0).max() > 1e-4
    np.testing.assert_allclose(theirs, jax.jit(network.probabilities)(weights, images), atol=5e-6)


class Sparse(nn.Module):
    transposed: bool = False

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(6, (3, 3), kernel_dilation=2, feature_group_count=3)(images)
        return (nn.ConvTranspose(4, (2, 2), (2, 2))(x) if self.transposed else nn.silu(x)).mean(axis=(1, 2))


class Attending(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.avg_pool(nn.gelu(nn.Conv(8, (3, 3), 3)(images)), (2, 2), padding="SAME")
        x = x.reshape(x.shape[0], -1, 8)
        token = self.param("token", nn.initializers.normal(1), (1, 1, 8))
        x = jnp.concatenate([jnp.tile(token, (x.shape[0], 1, 1)), x], axis=1)
        x += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
        heads = [part.reshape(x.shape[0], -1, 2, 4) for part in jnp.split(nn.Dense(24)(x), 3, axis=-1)]
        x += nn.dot_product_attention(*heads).reshape(x.shape) + jax.nn.dot_product_attention(*heads).reshape(x.shape)
        gate, values = jnp.unstack(jnp.stack([x, nn.Dense(8)(x)], axis=2).reshape(-1, 2, 8), axis=1)
        x = (nn.gelu(gate, approximate=False) * values).reshape(x.shape)
        return x[:, 0] + jnp.where(x > 0, jnp.sqrt(abs(x)), jnp.log(1 + x**2))[:, 1:].mean(axis=1)


def model_of(arch):
    weights = initial_weights(Network(make_backbone(arch), 3), jax.random.key(0), 12, 3)
    return StoredModel(arch, arch, ("a", "b", "c"), Framing(12), jax.device_get(weights))


def test_grouped_and_dilated_convolutions_are_written_and_others_refused_by_name(tmp_path):
    for name, network in {"plain": Sparse(), "transposed": Sparse(transposed=True)}.items():
        (tmp_path / name).write_bytes(model_of(name_of_network(network)).encode())
    words = ["--format=onnx", f"--output={tmp_path / 'out'}", "--trust-code"]
    run_here("export", tmp_path / "transposed", *words).assert_refused("conv_general_dilated", "savedmodel")
    printed = run_here("export", tmp_path / "plain", *words).json()
    assert printed["compared_on"] == "16 made-up images" and printed["largest_difference"] < 1e-6


@pytest.mark.slow
def test_a_transformer_of_flaxs_own_layers_translates_to_onnx(tmp_path):
    (tmp_path / "model").write_bytes(model_of(name_of_network(Attending())).encode())
    words = ["--format=onnx", f"--output={tmp_path / 'out'}", "--trust-code"]
    assert run_here("export", tmp_path / "model", *words).json()["largest_difference"] < 1e-5


def test_a_wrong_translation_is_caught_and_leaves_no_file(fitted, tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_model._ELEMENTWISE, "sub", "Add")
    run_here("export", fitted, "--format=onnx", f"--output={tmp_path / 'a'}").assert_refused("off the model's")
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_novelty_is_caught_too(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(ReferenceFeatures, "traced_novelty", lambda self, embeddings: embeddings[:, 0])
    run_here("export", fitted, "--format=onnx", f"--output={tmp_path / 'a'}").assert_refused("a novelty is")


def test_a_classifier_embeds_and_exports_though_its_fit_is_gone(fitted, trained, tmp_path):
    classifier = coaching_jax.load(shutil.copytree(fitted, tmp_path / "fit"))
    shutil.rmtree(tmp_path / "fit")
    files = sorted(fitted.parent.glob("test/*/*.jpg"))
    embeddings = classifier.embed(files)
    assert (embeddings.shape, embeddings.dtype, classifier.embed([]).shape) == ((12, 128), np.float32, (0, 128))
    np.testing.assert_allclose(classifier.embed(files[0]), embeddings[:1], atol=1e-5)
    nearest = np.argsort(-embeddings @ embeddings.T, axis=1)[:, 1]
    assert [files[row].parent for row in nearest] == [file.parent for file in files]
    assert len(coaching_jax.load(trained).embed(np.zeros((2, 8, 8), np.uint8))) == 2

    assert classifier.export(tmp_path / "a.onnx")["outputs"] == ["probabilities", "novelty"]
    assert classifier.export(tmp_path / "b", "safetensors", images=fitted.parent / "pool")["unknown_agreement"] == 1
    np.testing.assert_array_equal(coaching_jax.load(tmp_path / "b").embed(files), embeddings)
    for arguments, cause in {("a.onnx",): "exists", ("c",): "Choose from", ("c.pdf", "onnx"): "not .pdf"}.items():
        with pytest.raises(ValueError, match=cause):
            classifier.export(tmp_path / arguments[0], *arguments[1:])


def test_a_fit_of_arrays_exports(backbone, tmp_path):
    images = [np.asarray(photo(seed)) for seed in range(2)]
    config = {"student.init": f"hf:{backbone}", "data.image_size": 28}
    classifier = coaching_jax.fit((images, [0, 1]), workdir=tmp_path / "fit", config=config)
    assert classifier.export(tmp_path / "a.onnx")["compared_on"] == "16 made-up images"


def test_int8_is_smaller_is_calibrated_on_the_users_images_and_warns_of_a_loss(fitted, tmp_path, monkeypatch):
    def export(model, name, *words):
        return run_here("export", model, "--format=onnx", f"--output={tmp_path / name}", *words)

    whole = export(fitted, "whole").json()
    small = export(fitted, "small", "--quantize=int8")
    assert small.json()["megabytes"] < 0.4 * whole["megabytes"] and "Warning" not in small.stderr
    assert small.json()["top1"] == small.json()["model_top1"] == 1
    assert {"classes", "framing"} <= {entry.key for entry in onnx.load(tmp_path / "small").metadata_props}
    # Signed weights would saturate on x86 without VNNI, and so answer differently from machine to machine.
    types = {weights.data_type for weights in onnx.load(tmp_path / "small").graph.initializer}
    assert onnx.TensorProto.UINT8 in types and onnx.TensorProto.INT8 not in types

    export(fitted / "model.safetensors", "a", "--quantize=int8").assert_refused("--images")
    given = export(fitted / "model.safetensors", "a", "--quantize=int8", f"--images={fitted.parent / 'pool'}")
    assert given.json()["compared_on"] == "15 of your images"
    run_here("export", fitted, "--format=savedmodel", "--quantize=int8", "--output=b").assert_refused("--format=onnx")
    monkeypatch.setitem(onnx_model._ELEMENTWISE, "sub", "Max")
    export(fitted, "spoiled", "--quantize=int8").assert_refused("of the answers, so nothing was written")
    monkeypatch.setattr(verification, "_LEAST_AGREEMENT", 0)
    assert "quantising has cost accuracy: 100.0% became" in export(fitted, "spoiled", "--quantize=int8").stderr


def test_a_safetensors_file_is_a_model_and_its_damage_is_noticed(trained, tmp_path):
    file = tmp_path / "new/model.safetensors"
    digits = np.random.default_rng(0).integers(0, 256, (4, 8, 8), np.uint8)
    words = ["export", trained, "--format=safetensors", f"--output={file}"]
    assert run_here(*words).json()["classes"] == list("0123456789")
    np.testing.assert_array_equal(*(coaching_jax.load(model).predict_proba(digits) for model in (file, trained)))
    content = file.read_bytes()
    run_here(*words).assert_refused("exists already")
    assert list(file.parent.iterdir()) == [file] and file.read_bytes() == content
    for damaged, cause in ((content[:-9], "not a whole"), (content[:-1] + bytes([content[-1] ^ 1]), "checksum")):
        file.write_bytes(damaged)
        run_here("predict", file, file).assert_refused(cause)


def test_a_backbone_is_no_classifier(backbone, fitted, tmp_path):
    run_here("export", f"hf:{backbone}", "--format=onnx", f"--output={tmp_path / 'a'}").assert_refused("no classes")
    run_here("predict", f"hf:{backbone}", fitted.parent / "test").assert_refused("no classes")
