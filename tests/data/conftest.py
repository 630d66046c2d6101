import logging

import pytest


@pytest.fixture
def log(caplog):
    """What the package logs, even after a command has stopped its log from propagating."""
    logger = logging.getLogger("coaching_jax")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
