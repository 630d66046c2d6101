"""A small run on the digits, at step 0."""

from coaching_jax.experiment.configuration import load_settings
from coaching_jax.experiment.preparing import open_data
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.state import StateBuilder

SMALL = {"student.arch": "mlp8", "teacher.arch": "mlp8", "augment.ops": "none"}


def started(**changes):
    settings = load_settings("digits", SMALL | changes)
    source = open_data(settings)
    builder = StateBuilder(settings, source.summary, make_mesh())
    return builder, source, builder.first_state(builder.first_weights(source.sample(), {}))
