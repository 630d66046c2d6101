"""A variation of Coaching: the teacher also minimises the entropy of its predictions, on the digits."""

import dataclasses

import jax

import coaching_jax
from coaching_jax.extend import Batch, Coaching, State, Traced, entropy


@dataclasses.dataclass(frozen=True)
class ConfidentTeacher(Coaching):
    """It has all of Coaching's keys, and `method.confidence_weight` too."""

    confidence_weight: Traced[float] = 0.1

    def teacher_loss(self, state: State, batch: Batch, logits: dict[str, jax.Array]) -> dict[str, jax.Array]:
        terms = super().teacher_loss(state, batch, logits)
        return terms | {"confidence": self.confidence_weight * entropy(logits["weak"])}


if __name__ == "__main__":
    config = coaching_jax.get_config("digits")
    config.steps = 300
    config.method.name = ConfidentTeacher  # or --config.method.name=variation:ConfidentTeacher
    results = coaching_jax.train(config, "runs/variation")
    print(f"Test accuracy: {results['test']['top1']:.1%}")
