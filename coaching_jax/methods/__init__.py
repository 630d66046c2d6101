"""One file for each training method."""

from coaching_jax.methods.coaching import Coaching
from coaching_jax.methods.interface import Method
from coaching_jax.methods.pseudo_label import PseudoLabel
from coaching_jax.methods.supervised import Supervised
from coaching_jax.methods.uda import UDA

METHODS: dict[str, type[Method]] = {
    "coaching": Coaching,
    "supervised": Supervised,
    "pseudo_label": PseudoLabel,
    "uda": UDA,
}
