"""The clock by which `coaching launch` finds a hang runs during steps, and during nothing else."""

import pytest

from coaching_jax.training import loop
from coaching_jax.training.checkpoints import CheckpointWriter
from coaching_jax.training.trainer import Trainer
from tests.running import overrides, run_here


@pytest.mark.slow
def test_only_compiled_steps_are_timed(tmp_path, monkeypatch):
    heartbeat = tmp_path / "heartbeat"
    monkeypatch.setenv("COACHING_HEARTBEAT", str(heartbeat))
    is_timed = {}

    def spy(owner, name):
        original = getattr(owner, name)

        def noting(*arguments):
            is_timed.setdefault(name, []).append(heartbeat.exists())
            return original(*arguments)

        monkeypatch.setattr(owner, name, noting)

    for owner, name in (
        (Trainer, "take"),
        (loop, "evaluate"),
        (CheckpointWriter, "save"),
        (CheckpointWriter, "__exit__"),
    ):
        spy(owner, name)
    keys = overrides(steps=6, start_on_labels=2, steps_per_call=1, log_every=1, eval_every=3, checkpoint_every=2)
    keys += overrides(student__arch="mlp8", augment__ops="none")
    assert run_here("train", "--config=digits:uda", *keys, f"--workdir={tmp_path / 'run'}").status == 0
    assert is_timed.pop("take") == [False, True, False, True, True, True]  # each stage compiles at its first step
    assert len(is_timed) == 3 and not any(map(any, is_timed.values()))
    assert not heartbeat.exists()
