"""The only code that uses tf.data, and the only import of TensorFlow: quietly and without the accelerators."""

import os

if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # JAX sets it to 1 as it is imported; 0 is the user's wish
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # decoding has no use for it, and it announces itself at any level

import tensorflow as tf

for kind in ("GPU", "TPU"):
    if tf.config.get_visible_devices(kind):
        tf.config.set_visible_devices([], kind)  # they are JAX's
