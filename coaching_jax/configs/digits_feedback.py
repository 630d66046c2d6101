"""The paper's idea on its own: a teacher that never sees a label, and learns only from its student's loss.

Try it with `method.feedback` set to `exact`, `cosine` and `none`.
"""

from ml_collections import ConfigDict

from coaching_jax.configs import default, digits

METHODS = ("coaching",)


def get_config(method: str = "coaching") -> ConfigDict:
    config = digits.get_config(method)
    config.update(steps=3000, batch_size=64, unlabeled_batch_size=64)
    config.data.num_labeled = 100
    default.set_both(config, arch="mlp64", lr=0.05, weight_decay=5e-4, label_smoothing=0)
    config.method.update(feedback="cosine", feedback_weight=1, labels="sample", student_view="weak")
    config.method.update(supervised_weight=0, uda_weight=0)
    return config
