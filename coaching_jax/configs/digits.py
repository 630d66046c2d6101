"""scikit-learn's digits with 40 labels: half a minute on a CPU, and nothing to download."""

from ml_collections import ConfigDict

from coaching_jax.configs import default

METHODS = ("coaching", "supervised", "pseudo_label", "uda")


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.update(steps=3000, batch_size=40, unlabeled_batch_size=64, eval_every=500, select="last")
    config.data.update(name="digits", image_size=8, num_labeled=40, num_validation=197)
    config.augment.update(crop=0, flip=False, ops="jitter", num_ops=1, prob=1, labeled="strong")
    config.finetune.update(steps=200, lr=0.003, batch_size=40)
    default.set_both(config, arch="mlp256", lr=0.05, clip_norm=5, warmup_steps=150)
    if method in ("coaching", "uda"):
        config.augment.update(min_magnitude=4, magnitude=4, noise=0.25)
        config.method.update(uda_weight=2, uda_warmup_steps=900, uda_temperature=0.5, supervised_mask=1)
        config["teacher" if method == "coaching" else "student"].update(weight_decay=2e-3, label_smoothing=0.1)
    else:
        config.augment.update(min_magnitude=5, magnitude=5, noise=0.18)
        default.set_both(config, label_smoothing=0.2)
    if method == "coaching":
        config.student.lr = 0.1
        config.method.update(feedback="exact", student_view="strong")
    if method == "pseudo_label":
        config.method.update(threshold=0.5, student_view="strong")  # the smoothed teacher stays near 0.8 at most
    return config
