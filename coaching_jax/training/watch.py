"""Tells a run that has failed from one that is slow, or whose pool is skewed. docs/runs.md states the rules.

The watch reads only rows of metrics.jsonl. So a resumed run recovers what it knew by reading its log again, and every
host reaches the same verdict.
"""

import math
from collections.abc import Sequence

import numpy as np

from coaching_jax.methods.interface import State
from coaching_jax.training.log_files import Row
from coaching_jax.training.stages import Stages

_CONFIDENTLY_WRONG = 0.3  # nats above the loss of a uniform guess
_NEARLY_ALL = 0.9
_PROGRESS = 0.01  # the share by which a slow network's loss must fall


class Watch:
    def __init__(self, stages: Stages, state: State, classes: Sequence[str], pool_shares: np.ndarray | None) -> None:
        self.last_sound_step = 0  # of the last check at which every network was above chance
        self._method = stages.method
        self._classes = classes
        self._pool_shares = pool_shares
        self._roles = list(state.learners)
        self._labeler = self._roles[-1]  # the teacher, if there is one
        self._student_lr = state.student.settings.lr
        lengths = {"student": stages.steps - stages.start, "teacher": stages.method_steps}  # of their schedules
        self._end_of_warmup = {
            role: stages.start + learner.settings.steps_to_peak_rate(lengths[role])
            for role, learner in state.learners.items()
        }
        # A long run cannot wait as large a share of its steps, and a very short one is never judged.
        self._collapse_patience = int(np.clip(stages.steps // 6, 200, 10_000))
        self._chance_patience = int(np.clip(stages.steps // 4, 500, 20_000))
        self._collapsed: list[Row] = []  # the latest checks, as far back as each has shown a collapse
        self._stuck: list[Row] = []  # likewise, a student at chance

    def splits_to_score(self, row: Row) -> tuple[str, ...]:
        """For a check. A collapsed network may have memorised its few labels, and then only validation shows it."""
        return ("labeled", "validation") if self._is_concentrated(row) else ("labeled",)

    def observe(self, row: Row) -> None:
        if _metric("student", "labeled", "balanced_top1") not in row or not self._method.learns_from_labels:
            return
        self._collapsed = [*self._collapsed, row] if self._shows_collapse(row) else []
        self._stuck = [*self._stuck, row] if self._shows_stuck_student(row) else []
        if not self._collapsed and not self._at_chance(row, "labeled"):
            self.last_sound_step = row["step"]

    @property
    def failure(self) -> str | None:
        """In words, once there is one."""
        if _span(self._collapsed) >= self._collapse_patience:
            shares = self._collapsed[-1]["class_shares"]
            largest = self._classes[shares.index(max(shares))]
            return (
                f"Training has collapsed: {max(shares):.0%} of the pseudo labels are {largest!r}, and one class has "
                f"had most of them since step {self._collapsed[0]['step']}. "
                f"The likely cause is {self._method.cause_of_collapse()}."
            )
        if _span(self._stuck) >= self._chance_patience and not self._is_improving():
            return (
                "Training does not learn: the student has been at chance on the labeled images since step "
                f"{self._stuck[0]['step']}, and its loss is not falling. The likely cause is a learning rate that is "
                f"far too high or too low (student.lr={self._student_lr:g}), or labels that do not match the images."
            )
        return None

    def _shows_collapse(self, row: Row) -> bool:
        if row["step"] < self._end_of_warmup[self._labeler] or not self._is_concentrated(row):
            return False
        if self._contradicts_the_pool(row):
            # A network that has hardly left its random start may favour one class too, but it is unsure and at chance.
            has_learned = self._labeler not in self._at_chance(row, "labeled")
            is_total = max(row["class_shares"]) >= _NEARLY_ALL
            if self._is_confidently_wrong(row, "validation") or (has_learned and is_total):
                return True
        # The pool may be as skewed as its pseudo labels. Then only networks that know nothing have collapsed.
        return any(
            self._is_confidently_wrong(row, split) and self._at_chance(row, split) == self._roles
            for split in ("labeled", "validation")
        )

    def _is_confidently_wrong(self, row: Row, split: str) -> bool:
        return row.get(_metric(self._labeler, split, "loss"), 0) > self._uniform_loss + _CONFIDENTLY_WRONG

    def _contradicts_the_pool(self, row: Row) -> bool:
        """Whether the largest class of the pseudo labels is known to be less than half as large in the pool."""
        shares = row["class_shares"]
        return self._pool_shares is not None and self._pool_shares[np.argmax(shares)] < max(shares) / 2

    def _shows_stuck_student(self, row: Row) -> bool:
        at_chance = self._at_chance(row, "labeled")
        # A sound teacher that gives most images one class has a skewed pool, whose rare classes a student learns late.
        has_skewed_pool = self._labeler not in at_chance and self._is_concentrated(row)
        return row["step"] >= max(self._end_of_warmup.values()) and "student" in at_chance and not has_skewed_pool

    def _at_chance(self, row: Row, split: str) -> list[str]:
        """The roles of the networks that are, if the row scores that split."""
        chance = 1 / len(self._classes)
        luck = 0.1 * math.sqrt(chance)  # about three standard errors on 1,000 images
        return [
            role
            for role in self._roles
            if row.get(_metric(role, split, "balanced_top1"), 1) <= chance + luck
            # Under skewed labels, a slow start names only the largest class. Its low loss tells that from a failure.
            and row[_metric(role, split, "loss")] >= 0.9 * self._uniform_loss
        ]

    def _is_concentrated(self, row: Row) -> bool:
        """Whether one class is more than halfway from its even share to all of the pseudo labels."""
        return max(row.get("class_shares", [0])) > (1 + 1 / len(self._classes)) / 2

    def _is_improving(self) -> bool:
        """Whether a network that was at chance, one patience ago, has lowered its loss since."""
        now = self._stuck[-1]
        then = next(row for row in reversed(self._stuck) if now["step"] - row["step"] >= self._chance_patience)
        losses = [_metric(role, "labeled", "loss") for role in self._at_chance(then, "labeled")]
        return any(now[loss] < (1 - _PROGRESS) * then[loss] for loss in losses)

    @property
    def _uniform_loss(self) -> float:
        return math.log(len(self._classes))


def _metric(role: str, split: str, measure: str) -> str:
    return f"{split}_{measure}" if role == "student" else f"{role}_{split}_{measure}"


def _span(checks: list[Row]) -> int:
    return checks[-1]["step"] - checks[0]["step"] if checks else 0
