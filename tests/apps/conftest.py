import pytest

from tests.running import overrides


@pytest.fixture(scope="session")
def short_fit(fit):
    """Like `fit`, with fewer steps and smaller batches for each of the up to 16 heads that a fit trains."""
    short = overrides(steps=40, batch_size=32, unlabeled_batch_size=32, finetune__steps=10, finetune__batch_size=32)
    return lambda labeled, workdir, *words: fit(labeled, workdir, *short, *words)
