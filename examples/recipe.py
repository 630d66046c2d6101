"""An optimizer, a schedule and an augmentation of your own, on the digits."""

import jax
import jax.numpy as jnp
import optax

import coaching_jax


def amsgrad(learning_rate: optax.Schedule) -> optax.GradientTransformation:
    return optax.amsgrad(learning_rate, eps_root=1e-16)  # the `exact` estimator needs eps_root


def step_decay(step: jax.Array, steps: int) -> jax.Array:
    """Returns the factor of the peak rate, which drops to a tenth for the last fifth of the steps."""
    return jnp.where(step < 0.8 * steps, 1.0, 0.1)


def speckle(image: jax.Array, level: jax.Array, key: jax.Array) -> jax.Array:
    """Turns up to a fifth of the pixels black."""
    return jnp.where(jax.random.bernoulli(key, 0.2 * level, image.shape), 0, image)


if __name__ == "__main__":
    config = coaching_jax.get_config("digits")
    config.steps = 300
    config.student.optimizer = amsgrad  # or --config.student.optimizer=recipe:amsgrad
    config.student.update(lr=0.01, momentum=0, weight_decay=0)  # the preset's values are for Nesterov's momentum
    config.student.schedule = step_decay
    config.augment.ops = ["jitter", speckle]  # or --config.augment.ops=jitter,recipe:speckle
    results = coaching_jax.train(config, "runs/recipe")
    print(f"Test accuracy: {results['test']['top1']:.1%}")
