"""The presets. Each file lists its METHODS, and has `get_config(method)`."""

PRESETS = (
    "digits",
    "digits_feedback",
    "fashion_mnist",
    "cifar10",
    "cifar10_mpl",
    "cifar10_fast",
    "cifar10_gpu",
    "svhn",
    "imagenet10",
    "imagenet_openimages",
)
PAPERS_PRESETS = ("cifar10", "cifar10_mpl", "svhn", "imagenet10", "imagenet_openimages")  # their values never change
