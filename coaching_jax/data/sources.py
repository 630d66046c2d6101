"""Opens a run's data, and decides whether it lives on the device or is streamed to it."""

from coaching_jax.data import locate
from coaching_jax.data.collection import Collection, Encoded
from coaching_jax.data.in_memory import InMemorySource
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.source import Source
from coaching_jax.data.splits import split
from coaching_jax.data.streamed import StreamedSource
from coaching_jax.errors import UserError

MAX_BYTES_ON_DEVICE = 2**31 - 1


def open_source(settings: DataSettings, inception: bool = False) -> Source:
    train = locate.open_train(settings)
    parts = split(train, settings)  # refuses a split that cannot be made before any time goes into decoding
    others: dict[str, Collection] = {}
    if settings.unlabeled:
        others["unlabeled"] = locate.open_unlabeled(settings.unlabeled)
    if settings.validation:
        others["validation"] = locate.open_labeled(settings.validation, settings.num_classes).with_classes(
            train.classes
        )
    if (test := locate.open_test(settings)) is not None:
        others["test"] = test.with_classes(train.classes)

    size = (len(train) + len(others.get("unlabeled", ()))) * settings.image_size**2 * train.channels
    if not inception and size <= MAX_BYTES_ON_DEVICE:
        return InMemorySource(train, others, settings)
    if isinstance(train, Encoded):
        return StreamedSource(train, parts, others, settings, inception)
    need = "augment.crop=inception" if inception else f"{size / 2**30:.1f} GiB of pixels (the device holds 2 at most)"
    raise UserError(f"{train.origin} cannot be streamed, as {need} would need. Only folders and shards can.")
