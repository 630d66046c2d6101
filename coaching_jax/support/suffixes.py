"""Refuses an output whose name promises another format than is written."""

from pathlib import Path

from coaching_jax.support.errors import UserError

# The suffixes that suit each command's or format's output. A folder has none.
_OUTPUT_SUFFIXES = {
    "report": (".html", ".htm"),
    "benchmark": (".json",),
    "onnx": (".onnx",),
    "safetensors": (".safetensors",),
}
# The suffixes that promise a format. Any other is only part of a name, as in `model.v2`.
_FORMAT_SUFFIXES = (
    *(suffix for suffixes in _OUTPUT_SUFFIXES.values() for suffix in suffixes),
    *(".pdf", ".doc", ".docx", ".odt", ".pptx", ".md", ".tex", ".ipynb", ".png", ".jpg", ".jpeg", ".svg"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".xml", ".yaml", ".yml", ".toml", ".jsonl", ".parquet", ".npy", ".npz"),
    *(".pb", ".tflite", ".h5", ".hdf5", ".keras", ".pt", ".pth", ".ckpt", ".pkl", ".msgpack", ".gguf", ".ort"),
    *(".mlmodel", ".mlpackage", ".zip", ".tar", ".gz", ".tgz", ".xz"),
)


def check_suffix(name: str, kind: str) -> None:
    """`kind` is the format of an export, or else the command."""
    output = Path(name)
    suitable = _OUTPUT_SUFFIXES.get(kind, ())
    suffix = output.suffix.lower()
    if suffix in _FORMAT_SUFFIXES and suffix not in suitable and not output.is_dir():  # shards resume in their folder
        written, ending = (f"a {suitable[0]} file", suitable[0]) if suitable else ("a folder", "")
        raise UserError(f"This writes {written}, and not {suffix}. Call the --output {output.stem}{ending}.")
