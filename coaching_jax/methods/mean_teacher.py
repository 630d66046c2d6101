"""Mean Teacher (Tarvainen and Valpola, 2017): the targets come from a moving average of the student's weights.

That average is the student's own, under `student.ema_decay`, and it is what the run delivers. At a decay of 0 this is
the Pi model. As in Oliver et al. (2018), the network has one head, where the paper's ResNets have two.
"""

import dataclasses

import jax

from coaching_jax.core.batch import Batch, StudentView, View, independent_of_weak
from coaching_jax.core.diagnostics import pseudo_label_metrics
from coaching_jax.core.learner import Logits, Metrics, Terms
from coaching_jax.core.losses import hard_labels, squared_error
from coaching_jax.methods.interface import Method, State, optimizer_of, scaled, supervised_loss, train_student
from coaching_jax.support.schema import Count, NonNegative, Traced


@dataclasses.dataclass(frozen=True)
class MeanTeacher(Method):
    search_space = optimizer_of("student") | {
        "method.consistency_weight": scaled(5),
        "student.ema_decay": [0.9, 0.95, 0.99, 0.999],
    }

    consistency_weight: Traced[NonNegative] = 8.0
    consistency_warmup_steps: Count = 0
    student_view: StudentView = "weak"

    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled", "weak", independent_of_weak(self.student_view))

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        teacher_key, student_key = jax.random.split(key)
        teacher_logits = state.student.averaged().forward(batch.select("weak"), teacher_key).logits["weak"]
        view = independent_of_weak(self.student_view)

        def loss(logits: Logits) -> Terms:
            weight = self.consistency_weight * state.gaussian_ramp(self.consistency_warmup_steps)
            consistency = squared_error(logits[view], jax.nn.softmax(teacher_logits))
            return {"supervised": supervised_loss(state.student, logits, batch), "consistency": weight * consistency}

        updated, metrics, _ = train_student(state, batch, ("labeled", view), student_key, loss)
        return updated, metrics | pseudo_label_metrics(hard_labels(teacher_logits))
