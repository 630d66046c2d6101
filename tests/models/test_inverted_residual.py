"""The separable convolutions against XLA's own, and timm's layout against the networks' own weights."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from coaching_jax.models import Network, initial_weights, make_backbone, separable
from coaching_jax.models.inverted_residual import _ConvBatchNorm
from coaching_jax.training.loading import load_model


def assert_same_values_and_gradients(ours, theirs, *inputs):
    def gradients(function):
        return jax.jit(jax.value_and_grad(lambda *inputs: jax.numpy.sin(function(*inputs)).sum(), (0, 1)))(*inputs)

    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4), gradients(ours), gradients(theirs)
    )


@pytest.mark.parametrize(("size", "stride", "side"), [(3, 1, 5), (3, 2, 6), (5, 2, 7), (5, 1, 2)])
def test_slices_give_the_depthwise_convolution_and_its_gradients(size, stride, side):
    random = np.random.default_rng(0)
    inputs = [np.float32(random.normal(size=shape)) for shape in ((2, side, side + 1, 4), (size, size, 1, 4))]
    assert_same_values_and_gradients(
        lambda *inputs: separable.depthwise(*inputs, stride),
        lambda *inputs: separable.by_convolution(*inputs, stride),
        *inputs,
    )


def test_the_pointwise_convolution_has_a_products_gradients():
    random = np.random.default_rng(0)
    inputs = [np.float32(random.normal(size=shape)) for shape in ((2, 3, 3, 4), (1, 1, 4, 5))]
    assert_same_values_and_gradients(separable.pointwise, lambda x, kernel: x @ kernel[0, 0], *inputs)


def test_a_cpu_gets_no_grouped_convolution_and_an_accelerator_no_slices():
    gradient = jax.jit(jax.grad(lambda x, kernel: (separable.depthwise(x, kernel, 1) ** 2).sum(), (0, 1)))
    traced = gradient.trace(np.ones((2, 4, 4, 8), np.float32), np.ones((3, 3, 1, 8), np.float32))
    on_cpu, on_tpu = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "tpu"))
    assert "stablehlo.convolution" not in on_cpu
    assert "stablehlo.convolution" in on_tpu and "stablehlo.while" not in on_tpu


def test_folded_statistics_give_what_training_did_on_that_batch():
    layer = _ConvBatchNorm(4, 3, 2)
    x = np.float32(np.random.default_rng(0).normal(3, 2, (5, 6, 6, 2)))
    weights = layer.init(jax.random.key(0), x, False)
    trained, measured = layer.apply(weights, x, True, mutable="batch_stats")
    np.testing.assert_allclose(trained.std(axis=(0, 1, 2)), 1, atol=1e-3)
    np.testing.assert_allclose(layer.apply(weights | measured, x, False), trained, atol=1e-5)


def timms_name(arch, blocks, path):
    _, *modules, leaf = path
    leaf = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}.get(leaf, leaf)
    is_norm = path[-1] != "kernel"
    layer = modules[-1]
    if not modules[-2:][0].startswith("block"):
        last = ("conv_head", "bn2") if arch == "efficientnet_b0" else ("blocks.5.0.conv", "blocks.5.0.bn1")
        names = {"stem": ("conv_stem", "bn1"), "last": last, "hidden": ("conv_head",) * 2, "head": ("classifier",) * 2}
        return f"{names[layer][is_norm]}.{leaf}"
    number = int(modules[-2].removeprefix("block"))
    stage, place = [(stage, place) for stage, count in enumerate(blocks) for place in range(count)][number]
    order = ["expand", "depthwise", "project"][not number :]
    convolutions = {"expand": "conv_pw", "depthwise": "conv_dw", "project": "conv_pwl" if number else "conv_pw"}
    name = {"squeeze": "se.conv_reduce", "excite": "se.conv_expand"}.get(layer)
    if name is None:
        name = f"bn{order.index(layer) + 1}" if is_norm else convolutions[layer]
    return f"blocks.{stage}.{place}.{name}.{leaf}"


@pytest.mark.parametrize(
    ("arch", "theirs", "blocks", "published"),
    [
        ("mobilenetv3_small", "mobilenetv3_small_100", (1, 2, 3, 2, 3), 2_542_856),
        ("efficientnet_b0", "efficientnet_b0", (1, 2, 2, 3, 3, 4, 1), 5_288_548),
    ],
)
def test_timms_layout_is_read_whole(arch, theirs, blocks, published, tmp_path):
    shapes = initial_weights.eval_shape(Network(make_backbone(arch), 1000), jax.random.key(0), 32, 3)
    assert sum(shape.size for shape in jax.tree.leaves(shapes["params"])) == published
    random = np.random.default_rng(0)
    del shapes["constants"]
    weights = {path: random.random(shape.shape, np.float32) for path, shape in flatten_dict(shapes).items()}
    tensors = {}
    for path, array in weights.items():
        as_convolution = array[None, None] if array.ndim == 2 and path[1] != "head" else array
        transposed = as_convolution.transpose(3, 2, 0, 1) if as_convolution.ndim == 4 else array.T
        tensors[timms_name(arch, blocks, path)] = np.ascontiguousarray(transposed)
    save_file(tensors, tmp_path / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.2] * 3}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": theirs, "pretrained_cfg": inputs}))
    read = flatten_dict(load_model(f"hf:{tmp_path}").network()[1])
    assert [path for path in weights if not np.array_equal(weights[path], read[path])] == []
