"""What comes before any training: the process, the paths and the data."""

import dataclasses
import logging
from typing import Any

from jax.sharding import Mesh

from coaching_jax.data.formats import Data
from coaching_jax.data.location import absolute_location
from coaching_jax.data.opening import WhileDecoding, open_source
from coaching_jax.data.source import Source, Summary
from coaching_jax.support import compiler, process
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike, absolute
from coaching_jax.training.distributed import check_joined, join_job
from coaching_jax.training.loading import absolute_model
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)


def prepare_process(workdir: PathLike | None = None) -> None:
    """Joins the other hosts and sets up the compiler. It must come before a command's first use of a device."""
    join_job()
    if process.is_command_line():
        process.keep_freed_memory()
    check_joined()  # this starts the devices, so it follows the settings that they read
    compiler.enable_cache(workdir)


def with_absolute_paths(settings: Settings) -> Settings:
    """Makes every path absolute, so that config.json means the same from any directory."""
    paths: dict[str, Any] = {
        key: absolute_location(getattr(settings.data, key)) for key in ("path", "unlabeled", "validation", "test")
    }
    paths["split_file"] = settings.data.split_file and absolute(settings.data.split_file)
    networks: dict[str, Any] = {
        role: dataclasses.replace(network, init=absolute_model(network.init))
        for role, network in settings.networks.items()
        if network.init != "none"
    }
    return dataclasses.replace(settings, data=dataclasses.replace(settings.data, **paths), **networks)


def open_data(
    settings: Settings,
    given: Data | None = None,
    record: dict[str, Any] | None = None,
    while_decoding: WhileDecoding | None = None,
) -> Source:
    """`record` is the config.json of a run that has started, or of the one that it goes on from."""
    return open_source(settings.data, settings.augment.crop == "inception", given, record, while_decoding)


def data_change(stored: dict[str, Any], summary: Summary) -> str | None:
    """Says how the data differs from the `split` that a run has recorded, if it does."""
    now = dataclasses.asdict(summary)
    for key in ("classes", "labeled", "unlabeled", "validation", "fingerprint", "levels"):
        if stored.get(key) != now[key]:
            return f"split.{key} was {stored.get(key)} and is {now[key]}"
    return None


def check_same_data(stored: dict[str, Any], summary: Summary, run: RunDirectory) -> None:
    change = data_change(stored, summary)
    if change:
        raise UserError(
            f"The data has changed since {run.path} was started: {change}. Restore the data, or use a new directory."
        )


def describe_data(data: Summary, mesh: Mesh) -> None:
    skipped = "".join(f"; {count:,} skipped ({reason})" for reason, count in data.skipped.items())
    counts = ", ".join(f"{getattr(data, part):,} {part}" for part in ("labeled", "unlabeled", "validation", "test"))
    devices = f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
    logger.info("%d classes; %s%s. Devices: %s.", len(data.classes), counts, skipped, devices)
