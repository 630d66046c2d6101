"""What a method of your own is written with. A network is a plain Flax module and a source a plain function.

docs/python.md lists the members that are promised. docs/extending.md shows them in use.
"""

from coaching_jax.core.batch import Batch
from coaching_jax.core.learner import Learner
from coaching_jax.core.losses import cross_entropy, entropy
from coaching_jax.core.traced import is_on
from coaching_jax.methods.coaching import Coaching
from coaching_jax.methods.interface import Method, State, supervised_loss, train_student
from coaching_jax.support.schema import Traced

__all__ = [
    "Batch",
    "Coaching",
    "Learner",
    "Method",
    "State",
    "Traced",
    "cross_entropy",
    "entropy",
    "is_on",
    "supervised_loss",
    "train_student",
]
