"""The only code that uses tf.data, and the only import of TensorFlow: without the accelerators."""

import os

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # decoding has no use for it, and it announces itself at any level

import tensorflow as tf

for kind in ("GPU", "TPU"):
    if tf.config.get_visible_devices(kind):
        tf.config.set_visible_devices([], kind)  # they are JAX's
