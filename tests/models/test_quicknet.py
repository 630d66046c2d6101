"""The network that learns in few passes, and the convolution that it takes on a CPU."""

import jax
import numpy as np
import pytest

from coaching_jax.models import Network, initial_weights, make_backbone, winograd
from tests.making import flat, photo

PHOTOS = np.stack([np.asarray(photo(seed, (16, 16))) for seed in range(200)])


@pytest.mark.parametrize("side", [1, 3, 4, 7, 8])
def test_winograds_convolution_is_the_plain_one(side):
    random = np.random.default_rng(side)
    images, kernel = random.normal(size=(side, side, 2, 3)), random.normal(size=(3, 3, 3, 5))
    padded = np.pad(images, ((1, 1), (1, 1), (0, 0), (0, 0)))
    plain = sum(padded[y : y + side, x : x + side] @ kernel[y, x] for y in range(3) for x in range(3))
    with jax.enable_x64():
        np.testing.assert_allclose(jax.jit(winograd.convolve)(images, kernel), plain, atol=1e-11)


def started(arch):
    network = Network(make_backbone(arch), 3)
    weights = initial_weights(network, jax.random.key(0), 16, 3)
    return network, weights | {"constants": network.fitted_constants(PHOTOS)}


def test_the_form_for_a_cpu_has_the_same_logits_and_gradients():
    network, weights = started("quicknet4")

    def measured(network):
        def loss(params):
            logits, _ = network.apply(weights | {"params": params}, PHOTOS[:8] / 255, True, mutable="batch_stats")
            return (logits**2).sum(), logits

        return flat(jax.jit(jax.grad(loss, has_aux=True))(weights["params"]))

    plain, fast = measured(network), measured(network.clone(backbone=network.backbone.clone(for_cpu=True)))
    assert 0 < np.linalg.norm(fast - plain) < 1e-3 * np.linalg.norm(plain)


def test_the_stem_whitens_patches():
    noisy = np.uint8(np.clip(PHOTOS + np.random.default_rng(0).normal(0, 20, PHOTOS.shape), 0, 255))
    constants = Network(make_backbone("quicknet4"), 3).fitted_constants(noisy)
    standardised = (noisy / 255 - constants["pixel_mean"]) / constants["pixel_std"]
    patches = standardised.reshape(-1, 4, 4, 4, 4, 3).swapaxes(2, 3).reshape(-1, 48)
    whitened = patches @ constants["backbone"]["whitening"].reshape(48, -1)
    np.testing.assert_allclose(whitened.T @ whitened / len(patches), np.eye(24), atol=0.01)


@pytest.mark.parametrize("shape", [(5, 4, 4, 1), (5, 9, 9, 3)])
def test_blank_images_give_a_finite_stem(shape):
    constants = Network(make_backbone("quicknet4"), 3).fitted_constants(np.zeros(shape, np.uint8))
    assert np.isfinite(flat(constants)).all()


def test_convolutions_start_as_the_identity():
    kernel = started("quicknet4")[1]["params"]["backbone"]["layer1"]["kernel"]
    images = np.random.default_rng(0).random((4, 4, 2, 4), np.float32)
    result = winograd.convolve(images, kernel)
    np.testing.assert_allclose(result[..., :4], images, atol=1e-4)
    assert result[..., 4:].std() > 0.01


def test_a_mirrored_network_averages_an_image_with_its_mirror_image():
    (network, weights), mirrored = started("quicknet4"), Network(make_backbone("quicknet4_mirrored"), 3)
    images = PHOTOS[:4] / 255
    one, other = (jax.jit(network.predict)(weights, side) for side in (images, images[:, :, ::-1]))
    assert abs(one - other).max() > 1e-3
    np.testing.assert_allclose(jax.jit(mirrored.predict)(weights, images), (one + other) / 2, atol=1e-5)
