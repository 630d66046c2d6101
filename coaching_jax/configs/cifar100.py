"""CIFAR-100 with 10,000 labels and WideResNet-28-8. The paper has no such experiment, and none of this is tuned.

The network and the number of labels are those of USB's configs for UDA and FixMatch (Wang et al., 2022), and so are the
weight decay and the fairness weight of `fixmatch` and `freematch`. All other values are `cifar10`'s.
"""

from ml_collections import ConfigDict

from coaching_jax.configs import cifar10, default

METHODS = ("coaching", "supervised", "pseudo_label", "uda", "fixmatch", "freematch")


def get_config(method: str = "coaching") -> ConfigDict:
    config = cifar10.get_config(method)
    config.data.update(name="cifar100", num_labeled=10_000, split="stratified")
    default.set_both(config, arch="wrn28_8")
    if method in ("fixmatch", "freematch"):
        config.student.weight_decay = 0.001
    if method == "freematch":
        config.method.fairness_weight = 0.001
    return config
