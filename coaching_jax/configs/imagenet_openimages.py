"""The high-data regime (Section 3.2): all of ImageNet, and OpenImages without labels. The settings are `imagenet10`'s.

`imagenet_openimages:supervised` trains the first teacher as the paper does. Give that run as `teacher.init`: the
public weights here have seen the validation shards.
"""

from ml_collections import ConfigDict

from coaching_jax.configs import imagenet10

METHODS = ("coaching", "supervised", "self_training")


def get_config(method: str = "coaching") -> ConfigDict:
    config = imagenet10.get_config(method)
    config.data.num_labeled = "all"
    if method != "supervised":
        config.data.unlabeled = "tfds:open_images_v4"
        config.teacher.init = "hf:microsoft/resnet-50"
    if method == "coaching":
        # The trained teacher learns from the feedback alone.
        config.method.update(supervised_weight=0, uda_weight=0, uda_backoff=False)
    if method == "self_training":
        config.steps = 500_000  # a billion images, as in Yalniz et al. (2019)
        config.method.images_per_class = 1000  # they take 8,000 from a pool eleven times as large
    return config
