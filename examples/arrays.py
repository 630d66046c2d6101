"""Trains on arrays in memory: floats with two channels, of which most have no label."""

import numpy as np
from sklearn.datasets import load_digits

import coaching_jax

digits = load_digits()
edges = np.gradient(digits.images, axis=2)
images = np.stack([digits.images, edges], axis=-1)  # (count, height, width, channels)
labels = digits.target.copy()
labels[100:] = -1

config = coaching_jax.get_config("digits")
config.steps = 300
config.data.update(image_size=8, num_labeled="all", num_validation=0)
data = {
    "images": images[:1300],
    "labels": labels[:1300],
    "test_images": images[1300:],
    "test_labels": digits.target[1300:],
}
results = coaching_jax.train(config, "runs/arrays", data=data)  # or numpy.savez(file, **data), and set data.path
print(f"Test accuracy: {results['test']['top1']:.1%}")
print("Predicted:", *coaching_jax.load("runs/arrays").predict(images[-5:]))
