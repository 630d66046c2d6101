"""STL-10 with 1,000 labels and its 100,000 unlabeled images. The paper has no such experiment, and nothing is tuned.

The number of labels, the 96 pixels, the crop's padding and the fairness weight of `freematch` are those of USB (Wang et
al., 2022): see `fixmatch_stl10_1000_0.yaml` and `freematch_stl10_1000_0.yaml` in microsoft/Semi-supervised-learning.
USB trains a WideResNet-37-2. We keep the WideResNet-28-2 of `cifar10`, and all its other values.
"""

from ml_collections import ConfigDict

from coaching_jax.configs import cifar10

METHODS = ("coaching", "supervised", "pseudo_label", "uda", "fixmatch", "freematch")


def get_config(method: str = "coaching") -> ConfigDict:
    config = cifar10.get_config(method)
    config.data.update(name="stl10", image_size=96, num_labeled=1000, num_validation=1000, split="stratified")
    config.augment.update(crop=12, cutout=48)  # the same shares of the image as in `cifar10`
    if method == "freematch":
        config.method.fairness_weight = 0.001
    return config
