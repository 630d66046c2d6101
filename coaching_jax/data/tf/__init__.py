"""The only code that uses tf.data. Importing this imports TensorFlow, quietly and without the accelerators."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf

for kind in ("GPU", "TPU"):
    if tf.config.get_visible_devices(kind):
        tf.config.set_visible_devices([], kind)  # they are JAX's
