"""Label Gradient Alignment with VAT (Jackson and Schulman, 2019).

Each unlabeled image has a label of its own, trained so that the gradient on those labels matches the labeled gradient.
This was checked against the paper's abstract alone. So the normalised distance, the schedule and every setting may
differ from theirs: do not quote its results as the authors' method's.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from coaching_jax.core.batch import Batch
from coaching_jax.core.diagnostics import pseudo_label_metrics, update_metrics
from coaching_jax.core.learner import Learner, Metrics, Tree
from coaching_jax.core.losses import accuracy, cross_entropy, hard_labels
from coaching_jax.methods.interface import Method, State, optimizer_of, scaled, supervised_loss
from coaching_jax.methods.per_example import empty_table, read_rows, write_rows
from coaching_jax.methods.vat import VATLoss
from coaching_jax.support.schema import Count, NonNegative, ProperFraction, Traced

_ADAM = optax.scale_by_adam()
_SCALE_DECAY = 0.99
_MIN_SCALE = 1e-3


@dataclasses.dataclass(frozen=True)
class LGA(Method):
    views = ("labeled", "weak")
    search_space = optimizer_of("student") | {
        "method.label_lr": scaled(4),
        "method.consistency_weight": scaled(4),
        "method.vat_radius": scaled(3),
    }

    label_lr: Traced[NonNegative] = 0.1
    gradient_decay: ProperFraction = 0.9
    consistency_weight: Traced[NonNegative] = 0.3
    consistency_warmup_steps: Count = 0
    vat_radius: Traced[NonNegative] = 3.0

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        logits = empty_table(num_unlabeled, student.num_classes)
        return {
            "labels": {"logits": logits, "adam": jax.vmap(_ADAM.init)(logits)},  # each image counts its own visits
            "labeled_gradient": optax.tree.zeros_like(student.params),
            "fourth_moment": optax.tree.zeros_like(student.params),
        }

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        student = state.student
        memory = state.memory
        vat = VATLoss(self.vat_radius)
        rows = read_rows(memory["labels"], batch.pool_indices)
        ramp = state.gaussian_ramp(self.consistency_warmup_steps)
        labeled, imputed = (student.forward(batch.select(view), key) for view in self.views)
        adversarial = student.forward(vat.perturb(student, batch, key).select("strong"), key)
        labeled_loss, labeled_gradient = labeled.gradient(lambda logits: supervised_loss(student, logits, batch))
        vat_loss, vat_gradient = adversarial.gradient(lambda out: vat.loss(imputed.logits["weak"], out["strong"], {}))

        # The imputed labels descend the distance between the two gradients.
        def gradient_from(label_logits: jax.Array) -> Tree:
            return imputed.gradient(lambda logits: cross_entropy(logits["weak"], jax.nn.softmax(label_logits)))[1]

        unlabeled_gradient, pull_back = jax.vjp(gradient_from, rows["logits"])
        target = optax.incremental_update(labeled_gradient, memory["labeled_gradient"], 1 - self.gradient_decay)
        gap = optax.tree.sub(unlabeled_gradient, target)
        moment = optax.tree.update_moment(gap, memory["fourth_moment"], _SCALE_DECAY, order=4)
        (label_gradient,) = pull_back(jax.grad(normalised_distance)(gap, moment))
        change, adam = jax.vmap(_ADAM.update)(label_gradient, rows["adam"])
        rows = {"logits": rows["logits"] - self.label_lr * change, "adam": adam}

        # The network learns from the labels, and more and more from the imputed ones and from VAT.
        unsupervised = optax.tree.add_scale(unlabeled_gradient, self.consistency_weight, vat_gradient)
        gradient = optax.tree.add_scale(labeled_gradient, ramp, unsupervised)
        labels = write_rows(memory["labels"], batch.pool_indices, rows)
        memory = {"labels": labels, "labeled_gradient": target, "fourth_moment": moment}
        terms = {
            "supervised": labeled_loss,
            "pseudo_label": ramp * cross_entropy(imputed.logits["weak"], jax.nn.softmax(rows["logits"])),
            "consistency": ramp * self.consistency_weight * vat_loss,
        }
        return state.replace(student=student.update(gradient, imputed.batch_stats), memory=memory), {
            **update_metrics("student", student, terms, gradient),
            **pseudo_label_metrics(hard_labels(rows["logits"])),
            "student_accuracy": accuracy(labeled.logits["labeled"], batch.labels),
        }


def normalised_distance(gap: Tree, fourth_moment: Tree) -> jax.Array:
    """Each parameter counts about equally, whatever the size of its gradient."""
    return optax.tree.sum(jax.tree.map(lambda v, moment: v**2 / (_MIN_SCALE + jnp.sqrt(moment)), gap, fourth_moment))
