"""A method of your own: entropy minimisation (Grandvalet and Bengio, 2004), on the digits."""

import dataclasses

import jax

import coaching_jax
from coaching_jax.extend import Batch, Method, State, entropy, supervised_loss, train_student


@dataclasses.dataclass(frozen=True)
class MinimumEntropy(Method):
    """Each field is a key of the config, such as `method.strength`."""

    strength: float = 0.1
    views = ("labeled", "weak")

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, dict[str, jax.Array]]:
        def loss(logits: dict[str, jax.Array]) -> jax.Array:
            return supervised_loss(state.student, logits, batch) + self.strength * entropy(logits["weak"])

        updated, metrics, logits = train_student(state, batch, self.views, key, loss)
        return updated, {**metrics, "entropy": entropy(logits["weak"])}


if __name__ == "__main__":
    config = coaching_jax.get_config("digits:supervised")
    config.steps = 300
    config.method.name = MinimumEntropy  # or --config.method.name=method:MinimumEntropy
    config.method.strength = 0.3
    results = coaching_jax.train(config, "runs/method")
    print(f"Test accuracy: {results['test']['top1']:.1%}")
