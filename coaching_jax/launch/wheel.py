"""A wheel of the package as it is installed here, so that workers run this very version without a checkout."""

import base64
import hashlib
import importlib.metadata
import zipfile
from pathlib import Path

import coaching_jax

_DISTRIBUTION = "coaching-jax"


def wheel_name() -> str:
    return f"coaching_jax-{importlib.metadata.version(_DISTRIBUTION)}-py3-none-any.whl"


def build_wheel(directory: Path) -> Path:
    installed = importlib.metadata.distribution(_DISTRIBUTION)
    package = Path(coaching_jax.__file__).parent
    info = f"coaching_jax-{installed.version}.dist-info"
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.html")])
    files = {file.relative_to(package.parent).as_posix(): file.read_bytes() for file in sources}
    fields = [f"Name: {_DISTRIBUTION}", f"Version: {installed.version}"]
    fields += [f"Provides-Extra: {extra}" for extra in installed.metadata.get_all("Provides-Extra", [])]
    fields += [f"Requires-Dist: {requirement}" for requirement in installed.requires or ()]
    files[f"{info}/METADATA"] = "\n".join(["Metadata-Version: 2.1", *fields, ""]).encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: coaching\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(directory / wheel_name(), "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return directory / wheel_name()


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
