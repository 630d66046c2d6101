"""Writes a model in the chosen format and verifies it. The output appears whole or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from coaching_jax.experiment.export.outputs import output_shapes
from coaching_jax.experiment.export.samples import as_inputs, samples_for
from coaching_jax.experiment.export.verification import verify
from coaching_jax.experiment.preparing import prepare_process
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.paths import absolute, is_remote, move_to_new, output_exists, write_new, writing
from coaching_jax.support.suffixes import check_suffix
from coaching_jax.training.loading import load_model

_FORMATS = ("safetensors", "savedmodel", "onnx")


def export(model_name: str, format: str, output: str, quantize: str | None, images: str | None) -> dict[str, Any]:
    prepare_process()
    return export_model(load_model(model_name), format, output, quantize, images)


def export_model(
    model: StoredModel, format: str, output: str, quantize: str | None, images: str | None
) -> dict[str, Any]:
    """Returns what was written, and how closely it agrees with the model."""
    target = _checked_target(format, output, quantize)
    model.check_classifies()
    samples = samples_for(model, images, bool(quantize))
    with writing(target), _atomic_output(target) as partial:
        if format == "safetensors":
            partial.write_bytes(model.encode())
        elif format == "onnx":
            from coaching_jax.experiment.export.onnx_model import encode_onnx

            partial.write_bytes(encode_onnx(model))
        else:
            from coaching_jax.experiment.export.saved_model import write_saved_model

            write_saved_model(model, partial)
        if quantize:
            from coaching_jax.experiment.export.quantization import quantize_in_place

            quantize_in_place(partial, as_inputs(samples.calibration, model.framing))
        agreement = verify(model, format, partial, samples, bool(quantize))
        size = sum(file.stat().st_size for file in (partial, *partial.rglob("*")) if file.is_file())
    return {
        "output": str(target),
        "input": ["batch", model.framing.size, model.framing.size, model.framing.channels],
        "outputs": list(output_shapes(model)),
        "resizing": model.framing.in_words(),
        "classes": model.classes,
        "megabytes": round(size / 1e6, 3),
        **agreement,
    }


def _checked_target(format: str, output: str, quantize: str | None) -> epath.Path:
    if format not in _FORMATS:
        raise unknown("format", format, _FORMATS)
    if quantize not in (None, "int8"):
        raise unknown("quantization", str(quantize), ["int8"])
    if quantize and format != "onnx":
        raise UserError("--quantize needs --format=onnx.")
    check_suffix(output, format)
    target = epath.Path(absolute(output))
    if target.exists():
        raise output_exists(target)
    return target


@contextlib.contextmanager
def _atomic_output(target: epath.Path) -> Iterator[Path]:
    """Yields a temporary local path for a file or a folder, and moves it to a new `target` if the block succeeds."""
    local_parent = None if is_remote(target) else Path(target).parent
    if local_parent:
        local_parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", local_parent) as folder:
        partial = Path(folder, "model")
        yield partial
        if local_parent:
            move_to_new(partial, Path(target))
        else:
            _upload(partial, target)


def _upload(local: Path, target: epath.Path) -> None:
    if local.is_file():
        write_new(target, local.read_bytes())
        return
    # A bucket cannot rename a folder, so saved_model.pb goes last. Without it, the folder is no SavedModel.
    for child in sorted(local.iterdir(), key=lambda child: (child.name == "saved_model.pb", child.name)):
        _upload(child, target / child.name)
