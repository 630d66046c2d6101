"""Whether an accelerator computes what a CPU does: a few float32 steps on each, from the same start."""

from typing import Any

import jax
import numpy as np

from coaching_jax.experiment.benchmark.made_up import made_up_source
from coaching_jax.experiment.configuration import override
from coaching_jax.methods.coaching import Coaching
from coaching_jax.support import compiler
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.trainer import Trainer

_STEPS = 3
_BATCH = 8
# Rounding can move a maximum or a ReLU to its other side, so whole steps agree far less than one operation does.
_TOLERANCE = 0.05


def compare_with_cpu(settings: Settings, device: Any) -> dict[str, Any]:
    """`difference` is the largest, over the networks, of the gap between the two updates over the CPU's own."""
    small = _shortened(settings, device.platform)
    expected = _updates(small, jax.local_devices(backend="cpu")[0])
    found = _updates(small, device)
    gaps = [np.linalg.norm(found[role] - update) / (np.linalg.norm(update) or 1) for role, update in expected.items()]
    difference = float(np.max(gaps))
    return {"steps": _STEPS, "difference": difference, "agrees": difference <= _TOLERANCE}


def _shortened(settings: Settings, platform: str) -> Settings:
    changes = {"steps": _STEPS, "steps_per_call": 1, "start_on_labels": 0, "end_on_labels": 0, "dtype": "float32"}
    changes |= {"batch_size": _BATCH, "unlabeled_batch_size": _BATCH}
    changes |= {f"{role}.{key}": 0 for role in ("student", "teacher") for key in ("warmup_steps", "wait_steps")}
    if isinstance(settings.method, Coaching):  # the steps between feedbacks do nothing new, and are slow to compile
        changes["method.feedback_every"] = 1
    if platform == "tpu":  # its warp is another one, by design
        changes["augment.ops"] = "none"
    return override(settings.to_dict(), changes)


def _updates(settings: Settings, device: Any) -> dict[str, np.ndarray]:
    """Returns how far the steps move each network's parameters."""
    source = made_up_source(settings.data)
    builder = StateBuilder(settings, source.summary, make_mesh([device]))
    with jax.default_device(device):
        state = builder.first_state(builder.first_weights(source.sample(), {}))
        before = {role: _flat(getattr(state, role).params) for role in settings.networks}
        trainer = Trainer(settings, source, builder.mesh, state)
        with trainer.calls() as calls:
            for call in calls:
                step = trainer.compiled_step.lower(state, *call.arguments).compile(compiler.in_a_hurry(device.platform))
                state, _ = step(state, *call.arguments)
    return {role: _flat(getattr(state, role).params) - start for role, start in before.items()}


def _flat(params: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])
