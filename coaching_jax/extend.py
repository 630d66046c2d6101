"""What a method of your own is written with. A network is a plain Flax module and a source a plain function.

These names are kept forever, with the members that docs/python.md lists. docs/extending.md shows them in use.
"""

from coaching_jax.core.batch import Batch
from coaching_jax.core.learner import Learner
from coaching_jax.core.losses import cross_entropy, entropy
from coaching_jax.methods.interface import Method, State, supervised_loss, train_student

__all__ = ["Batch", "Learner", "Method", "State", "cross_entropy", "entropy", "supervised_loss", "train_student"]
