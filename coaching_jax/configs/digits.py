"""scikit-learn's digits with 40 labels: seconds on a CPU, and nothing to download."""

from ml_collections import ConfigDict

from coaching_jax.configs import default

METHODS = ("coaching", "supervised", "pseudo_label", "uda")


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.update(steps=3000, batch_size=40, unlabeled_batch_size=64, eval_every=500, select="last")
    config.data.update(name="digits", image_size=8, num_labeled=40, num_validation=197)
    config.augment.update(crop=0, flip=False, ops="jitter", num_ops=1, prob=1, min_magnitude=5, magnitude=5)
    config.augment.update(noise=0.075, labeled="strong")
    config.finetune.update(steps=200, lr=0.003, batch_size=40)
    default.set_both(config, arch="mlp128", clip_norm=5, warmup_steps=150)
    if method == "coaching":
        config.teacher.update(lr=0.05, weight_decay=2e-3, label_smoothing=0.1)
        config.student.update(lr=0.1)
        config.method.update(student_view="strong", uda_weight=2, uda_warmup_steps=900, uda_temperature=0.5)
    return config
