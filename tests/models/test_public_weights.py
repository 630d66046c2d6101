"""Weights in the layouts of timm and transformers, against a forward pass written from their names."""

import hashlib
import json
import unittest.mock

import numpy as np
import pytest
import scipy.special
from huggingface_hub.errors import RevisionNotFoundError
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file

import coaching_jax
from coaching_jax.inference.stored_model import warm_start
from coaching_jax.models import hub
from coaching_jax.training.loading import load_model
from tests.making import photo
from tests.running import run_here

MEAN = [0.4, 0.5, 0.6]
STD = [0.2, 0.3, 0.25]


def timm_names(stage, block, layer):
    prefix = f"layer{stage + 1}.{block}."
    if stage < 0:
        return "conv1", "bn1"
    return (
        (f"{prefix}conv{layer}", f"{prefix}bn{layer}") if layer else (f"{prefix}downsample.0", f"{prefix}downsample.1")
    )


def transformers_names(stage, block, layer):
    prefix = f"resnet.encoder.stages.{stage}.layers.{block}." + (f"layer.{layer - 1}" if layer else "shortcut")
    prefix = "resnet.embedder.embedder" if stage < 0 else prefix
    return f"{prefix}.convolution", f"{prefix}.normalization"


def random_resnet18(image, names, head):
    """Draws the weights as it goes, in PyTorch's conventions. Returns them, and the image's probabilities."""
    random = np.random.default_rng(0)
    tensors = {}

    def windows(x, size, stride):
        padded = np.pad(x, ((0, 0), *[(size // 2, size // 2)] * 2))
        return sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::stride, ::stride]

    def layer(x, width, size, stride, *place):
        conv, norm = names(*place)
        kernel = tensors[f"{conv}.weight"] = random.normal(0, (len(x) * size**2) ** -0.5, (width, len(x), size, size))
        scale, bias, mean, var = values = random.uniform(0.5, 1.5, (4, width))
        tensors.update(
            zip((f"{norm}.{end}" for end in ("weight", "bias", "running_mean", "running_var")), values, strict=True)
        )
        tensors[f"{norm}.num_batches_tracked"] = np.zeros(1)
        y = np.tensordot(windows(x, size, stride), kernel, ((0, 3, 4), (1, 2, 3)))
        return ((y - mean) / np.sqrt(var + 1e-5) * scale + bias).transpose(2, 0, 1)

    x = layer(((image / 255 - MEAN) / STD).transpose(2, 0, 1), 64, 7, 2, -1, 0, 0).clip(0)
    x = windows(x, 3, 2).max(axis=(3, 4))
    for stage in range(4):
        for block in range(2):
            width = 64 * 2**stage
            stride = 2 if stage and not block else 1
            y = layer(layer(x, width, 3, stride, stage, block, 1).clip(0), width, 3, 1, stage, block, 2)
            x = (y + (layer(x, width, 1, 2, stage, block, 0) if stride == 2 else x)).clip(0)
    tensors[f"{head}.weight"] = random.normal(0, 0.01, (5, 512))
    tensors[f"{head}.bias"] = random.normal(size=5)
    logits = tensors[f"{head}.weight"] @ x.mean(axis=(1, 2)) + tensors[f"{head}.bias"]
    return {name: np.float32(array) for name, array in tensors.items()}, scipy.special.softmax(logits)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_public_weights_predict_as_their_own_library_would(library, tmp_path):
    image = np.asarray(photo(size=(64, 64)))
    if library == "timm":
        tensors, expected = random_resnet18(image, timm_names, "fc")
        inputs = {"input_size": [3, 64, 64], "crop_pct": 1, "mean": MEAN, "std": STD}
        files = {"config": {"architecture": "resnet18", "pretrained_cfg": inputs}}
    else:
        tensors, expected = random_resnet18(image, transformers_names, "classifier.1")
        files = {"config": {"model_type": "resnet", "layer_type": "basic", "depths": [2, 2, 2, 2]}}
        files["preprocessor_config"] = {"size": 64, "crop_pct": 1, "image_mean": MEAN, "image_std": STD}
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_allclose(coaching_jax.load(f"hf:{tmp_path}").predict_proba([image])[0], expected, rtol=1e-3)
    run_here("evaluate", f"hf:{tmp_path}").assert_refused("--test")

    headless = {name: array for name, array in tensors.items() if not name.startswith(("fc.", "classifier."))}
    save_file(headless, tmp_path / "model.safetensors")
    backbone = load_model(f"hf:{tmp_path}")
    assert (backbone.classes, backbone.width) == ((), 512)


def test_a_warm_start_takes_the_head_of_the_classes_that_it_knows(trained):
    model = load_model(str(trained))
    head = model.weights["params"]["head"]
    fresh = {
        **model.weights,
        "params": {**model.weights["params"], "head": {k: 0 * v[..., :2] for k, v in head.items()}},
    }
    np.testing.assert_array_equal(
        warm_start(fresh, model, ["7", "2"])["params"]["head"]["kernel"], head["kernel"][:, [7, 2]]
    )
    assert not warm_start(fresh, model, ["7", "cat"])["params"]["head"]["kernel"].any()


def test_weights_that_cannot_be_had_or_read_are_refused(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(ValueError, match="not a ResNet-18, a ResNet-50, a DINOv2, a SigLIP"):
        hub.load_public_model(str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run_here("evaluate", "hf:no/such/name").assert_refused("hf:/path/to/folder")
    outage = run_here("evaluate", "hf:nobody/nothing")
    assert outage.status == 1 and "hf:/path/to/folder" in outage.stderr  # a supervisor tries 1 again


@pytest.mark.slow
@pytest.mark.parametrize("serves_revisions", [True, False])
def test_a_default_model_is_pinned_and_its_checksum_is_kept(serves_revisions, backbone, fitted, tmp_path, monkeypatch):
    served = set()

    def download(repo, name, revision="main"):
        if revision != "main" and not serves_revisions:
            raise RevisionNotFoundError("No such revision.", response=unittest.mock.MagicMock())
        served.add(revision)
        return backbone / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    words = [
        f"--labeled={fitted.parent / 'labeled'}",
        f"--test={fitted.parent / 'test'}",
        "--config.data.image_size=28",
    ]
    assert run_here("fit", *words, f"--workdir={tmp_path}").status == 0
    assert served == {hub.files.REVISIONS["facebook/dinov2-small"] if serves_revisions else "main"}
    checksum = hashlib.sha256((backbone / "model.safetensors").read_bytes()).hexdigest()
    versions = json.loads((tmp_path / "config.json").read_text())["versions"]
    assert versions["hf:facebook/dinov2-small"] == f"sha256:{checksum}"
