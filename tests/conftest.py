import gc
import importlib.metadata
import os
import shutil
import signal
import tempfile
from pathlib import Path

# Before JAX or TFDS is imported. Subprocesses inherit all of it.
os.environ |= {"NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu"}
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # these tests compile far longer than they run
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
_COMPILED = Path(__file__).parents[1] / ".pytest_cache/compiled"  # kept from one run of the tests to the next
_OWNS_SCRATCH = "COACHING_TEST_SCRATCH" not in os.environ
_SCRATCH = os.environ.setdefault("COACHING_TEST_SCRATCH", tempfile.mkdtemp() if _OWNS_SCRATCH else "")
os.environ |= {
    "XDG_CACHE_HOME": f"{_SCRATCH}/cache",
    "TFDS_DATA_DIR": f"{_SCRATCH}/tfds",
    "JAX_COMPILATION_CACHE_DIR": str(_COMPILED),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**30),  # with a limit, JAX locks the cache against other processes
}

import hypothesis  # noqa: E402
import pytest  # noqa: E402

from coaching_jax.support import compiler  # noqa: E402
from tests.browsing import open_browser  # noqa: E402
from tests.making import write_classes  # noqa: E402
from tests.running import QUICK, overrides, run_here  # noqa: E402
from tests.tiny_backbone import write_backbone, write_siglip  # noqa: E402

hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_configure():
    compiler.drop_unfinished(_COMPILED)  # some tests kill a process, which may be writing there
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would our children
    gc.set_threshold(500_000)  # tracing makes millions of objects that live on


def pytest_unconfigure():
    if _OWNS_SCRATCH:
        shutil.rmtree(_SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run. Tests must not change it."""
    workdir = tmp_path_factory.mktemp("trained") / "run"
    result = run_here("train", *QUICK, f"--workdir={workdir}")
    assert result.status == 0, result.stderr
    return workdir


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy [1] é")


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    write_backbone(folder := tmp_path_factory.mktemp("backbone") / "dinov2")
    return folder


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return f"--siglip=hf:{write_siglip(tmp_path_factory.mktemp('backbone') / 'siglip')}"


@pytest.fixture(scope="session")
def small(backbone):
    """The flags for the small backbone."""
    return [f"--config.student.init=hf:{backbone}", "--config.data.image_size=28"]


@pytest.fixture(scope="session")
def default_fit(small):
    def run(labeled, workdir, *words):
        return run_here("fit", f"--labeled={labeled}", f"--workdir={workdir}", *small, *words)

    return run


@pytest.fixture(scope="session")
def fit(default_fit):
    """With fewer steps and smaller batches for each of the up to 16 heads that a fit trains."""
    short = overrides(steps=40, batch_size=32, unlabeled_batch_size=32, finetune__steps=10, finetune__batch_size=32)
    return lambda labeled, workdir, *words: default_fit(labeled, workdir, *short, *words)


@pytest.fixture(scope="session")
def fitted(default_fit, tmp_path_factory):
    """A finished fit, beside the folders labeled, pool and test. Tests must not change them."""
    root = tmp_path_factory.mktemp("fitted")
    for name, count, seed in (("labeled", 3, 0), ("pool", 10, 100), ("test", 4, 200)):
        write_classes(root / name, count, seed)
    result = default_fit(root / "labeled", root / "fit", f"--unlabeled={root / 'pool'}", f"--test={root / 'test'}")
    assert result.status == 0, result.stderr
    return root / "fit"


@pytest.fixture
def saves_settle_at_once(monkeypatch):
    """The labeling page does not wait for another program to finish its save."""
    monkeypatch.setattr("coaching_jax.apps.label.label_store._SECONDS_TO_SETTLE", 0)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as driver:
        yield driver
