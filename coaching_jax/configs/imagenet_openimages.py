"""The high-data regime (Section 3.2): all of ImageNet, and OpenImages without labels. The settings are `imagenet10`'s.

`imagenet_openimages:supervised` trains the first teacher as the paper does. Give that run as `teacher.init`: the
public weights here have seen the validation shards.
"""

from ml_collections import ConfigDict

from coaching_jax.configs import imagenet10

METHODS = ("coaching", "supervised")


def get_config(method: str = "coaching") -> ConfigDict:
    config = imagenet10.get_config(method)
    config.data.num_labeled = "all"
    if method == "coaching":
        config.data.unlabeled = "tfds:open_images_v4"
        config.teacher.init = "hf:microsoft/resnet-50"
        config.method.update(supervised_weight=0, uda_weight=0)  # the trained teacher learns from the feedback alone
    return config
