"""Tests against the real programs. tests/systems/run starts them, in a network namespace that reaches nothing."""

import socket

import pytest


def pytest_sessionstart():
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        pytest.exit("These tests must not be able to reach a network. Run `make test-systems`.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A skipped test has shown nothing, so it fails, unless it is one that a machine may be unable to run."""
    report = yield
    if report.skipped and not item.get_closest_marker("may_skip"):
        report.outcome = "failed"
    return report


def pytest_configure(config):
    config.addinivalue_line("markers", "may_skip: needs what not every machine can start")
