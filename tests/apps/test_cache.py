"""The feature cache may lose rows, but it never returns a wrong one."""

import contextlib
import sqlite3

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from coaching_jax.apps.features.cache import FeatureCache

ROWS = {bytes([number]) * 16: np.full(64, number, np.float32) for number in range(40)}


def fill(cache):
    for digest, values in ROWS.items():
        cache.put(digest, values)
    cache.commit()


def found_in(cache):
    return {digest: values for digest in ROWS if (values := cache.get(digest)) is not None}


@settings(max_examples=12)
@given(position=st.floats(0, 1), damage=st.binary(min_size=1, max_size=64))
@example(position=0, damage=b"not a database")
@example(position=0.99, damage=b"x")
def test_a_damaged_file_gives_no_wrong_row_and_can_be_filled_again(position, damage, tmp_path_factory):
    file = tmp_path_factory.mktemp("cache") / "features.sqlite"
    with contextlib.closing(FeatureCache(file)) as cache:
        fill(cache)
    with file.open("r+b") as opened:
        opened.seek(int(position * file.stat().st_size))
        opened.write(damage)

    with contextlib.closing(FeatureCache(file)) as cache:
        for digest, values in found_in(cache).items():
            np.testing.assert_array_equal(values, ROWS[digest])
        fill(cache)
        fill(cache)  # the first may only have come upon the damage
        assert found_in(cache).keys() == ROWS.keys()


def test_a_locked_file_is_not_taken_for_a_damaged_one(tmp_path, monkeypatch):
    file = tmp_path / "features.sqlite"
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda file, timeout: connect(file, timeout=0))
    with contextlib.closing(FeatureCache(file)) as cache:
        fill(cache)
        with contextlib.closing(connect(file)) as other_fit:
            other_fit.execute("BEGIN EXCLUSIVE")
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                found_in(cache)
        assert found_in(cache).keys() == ROWS.keys()
