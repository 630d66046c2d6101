"""The teacher's gradient, taken from the shipped step in float64, against autodiff of the paper's Equation 2."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from coaching_jax.core import feedback
from coaching_jax.core.batch import view_key
from coaching_jax.methods import coaching
from coaching_jax.methods.coaching_additions import symmetric_beta
from coaching_jax.training.settings import Settings
from coaching_jax.training.step import jit_step
from tests.making import builder_of, first_state, flat, raw_batch, shipped_step

IMAGES, CLASSES = 3, 3
LABELINGS = list(itertools.product(range(CLASSES), repeat=IMAGES))
SPREAD = 0.25  # of h, so far
DECAY = 2**-6  # powers of two, so that no setting is rounded on its way through float32
OPTIMIZERS = {"sgd": ("sgd", 0), "nesterov": ("nesterov", 0.875), "adamw": ("adamw", 0.875), "muon": ("muon", 0.625)}
OWN = {
    "optax:sgd(momentum=0.5)": functools.partial(optax.sgd, momentum=0.5),
    "optax:lamb(eps_root=1e-16)": functools.partial(optax.lamb, eps_root=1e-16),
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


class Tiny:
    """Two tiny networks. The teacher has no loss but the feedback, and a rate of 1: its step is minus its gradient."""

    def __init__(self, estimator, optimizer, rate, **changes):
        name, momentum = OPTIMIZERS.get(optimizer, (optimizer, 0))
        config = {
            "batch_size": 4,
            "unlabeled_batch_size": IMAGES,
            "data": {"image_size": 4},
            "augment": {"crop": 0, "flip": False, "ops": "none"},
            "method": {"feedback": estimator, "supervised_weight": 0, "uda_weight": 0},
            "teacher": {"arch": "mlp5", "optimizer": "sgd", "momentum": 0, "lr": 1, "weight_decay": 0},
            "student": {"arch": "mlp6", "optimizer": name, "momentum": momentum, "lr": rate, "weight_decay": DECAY},
        }
        self.settings = Settings.from_dict(
            config | {"teacher.schedule": "constant", "student.schedule": "constant"} | changes
        )
        object.__setattr__(self.settings, "dtype", "float64")  # no choice for users, since accelerators lack it
        state = first_state(builder_of(self.settings))
        state = jax.tree.map(lambda x: x.astype(float) if x.dtype == np.float32 else x, state)
        self.raw, self.step = raw_batch(self.settings), shipped_step(self.settings)
        # One step on other images gives the student's optimizer a history.
        warmed, _ = self.step(state, raw_batch(self.settings, seed=1))
        self.state = state.replace(student=warmed.student)

    def with_history(self, baseline, variance):
        history = feedback.History(jnp.array(baseline), jnp.array(variance))
        return self.state.replace(memory=self.state.memory | {"feedback": history})

    def probabilities(self, teacher_params):
        logits = self._logits(self.state.teacher, teacher_params, self.raw.unlabeled)
        return jax.nn.softmax(logits / self.settings.method.label_temperature)

    def confident(self):
        method = self.settings.method
        plain = jax.nn.softmax(self._logits(self.state.teacher, self.state.teacher.params, self.raw.unlabeled))
        if not method.adaptive_threshold_decay:
            return plain.max(axis=1) >= method.label_threshold
        seen = self.state.memory["thresholds"]
        by_class = seen["confidence"] * seen["mean_prediction"] / seen["mean_prediction"].max()
        return plain.max(axis=1) >= by_class[plain.argmax(axis=1)]

    def student_after(self, labeling):
        """Equation 1, with the optimizers written out."""
        student, settings = self.state.student, self.settings.student
        labeling = labeling * self.confident()[:, None]
        gradient = jax.grad(self._loss)(student.params, self.raw.unlabeled, labeling, settings.label_smoothing)
        if weight := self.settings.method.mixup_weight:
            gradient = optax.tree.add_scale(gradient, weight, jax.grad(self._mixup_loss)(student.params, labeling))
        if weight := self.settings.method.labeled_weight:
            gradient = jax.tree.map(
                lambda g_u, g: g_u + weight * g, gradient, jax.grad(self.labeled_loss)(student.params)
            )
        if settings.clip_norm:
            norm = jnp.sqrt(sum(jnp.sum(g**2) for g in jax.tree.leaves(gradient)))
            gradient = jax.tree.map(lambda g: g * jnp.minimum(1, settings.clip_norm / norm), gradient)
        beta = settings.momentum

        if settings.optimizer in OWN:
            change, _ = OWN[settings.optimizer](settings.lr).update(gradient, student.opt_state["own"], student.params)
            return jax.tree.map(lambda w, c: w + c - settings.lr * DECAY * w * (w.ndim > 1), student.params, change)

        def momentum(weight, g, velocity):
            g = g + DECAY * weight * (weight.ndim > 1)
            velocity = beta * velocity + g
            return weight - settings.lr * (g + beta * velocity if settings.optimizer == "nesterov" else velocity)

        def adamw(weight, g, mean, square):
            mean, square = (
                (beta * mean + (1 - beta) * g) / (1 - beta**2),
                (0.999 * square + 0.001 * g**2) / (1 - 0.999**2),
            )
            return weight - settings.lr * (
                mean / (jnp.sqrt(square + 1e-16) + 1e-8) + DECAY * weight * (weight.ndim > 1)
            )

        def muon(weight, g, mean):
            mean = beta * mean + (1 - beta) * g
            x = beta * mean / (1 - beta**3) + (1 - beta) * g / (1 - beta**2)  # Nesterov's, at the second update
            x = x / (jnp.linalg.norm(x) + 1e-8)
            for _ in range(3):
                x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
            return weight - settings.lr * (x + DECAY * weight)

        def beside_muon(weight, g, velocity):
            velocity = 0.85 * velocity + g
            return weight - settings.lr * (g + 0.85 * velocity + DECAY * weight * (weight.ndim > 1))

        if settings.optimizer == "muon":
            groups = student.opt_state["muon"].inner_states
            means = flatten_dict(groups["hidden"].inner_state["momentum"].mu)
            velocities = flatten_dict(groups["rest"].inner_state["momentum"].trace)
            weights, gradients, hidden = (
                flatten_dict(student.params),
                flatten_dict(gradient),
                ("backbone", "hidden", "kernel"),
            )
            after = {
                name: beside_muon(weights[name], gradients[name], velocities[name])
                for name in weights.keys() - {hidden}
            }
            return unflatten_dict(after | {hidden: muon(weights[hidden], gradients[hidden], means[hidden])})
        if settings.optimizer == "adamw":
            history = student.opt_state["adam"]
            return jax.tree.map(adamw, student.params, gradient, history.mu, history.nu)
        return jax.tree.map(momentum, student.params, gradient, student.opt_state["momentum"].trace)

    def equation_2(self, labeled_loss_of):
        """Its gradient in the teacher's parameters."""
        return flat(jax.jit(jax.grad(lambda p: labeled_loss_of(self.probabilities(p))))(self.state.teacher.params))

    def loss_of_expected_student(self, probabilities):
        """As the paper writes it: the expectation, over all labelings, of the student's next parameters."""
        students = jax.vmap(self.student_after)(jax.nn.one_hot(np.array(LABELINGS), CLASSES))
        expected = jax.tree.map(lambda stack: jnp.tensordot(chances(probabilities), stack, 1), students)
        return self.labeled_loss(expected)

    def loss_of_soft_student(self, probabilities):
        return self.labeled_loss(self.student_after(probabilities))

    def labeled_loss(self, params):
        return self._loss(params, self.raw.labeled, jax.nn.one_hot(self.raw.labels, CLASSES), 0)

    def shipped_gradient(self, state):
        return flat(self.state.teacher.params) - flat(state.teacher.params)

    def shipped_expectation(self, baseline=0.0):
        """Takes the shipped step until it has drawn every labeling. Each is recognised by what it taught."""
        students = jax.jit(jax.vmap(self.student_after))(jax.nn.one_hot(np.array(LABELINGS), CLASSES))
        students = np.concatenate(
            [np.reshape(leaf, (len(LABELINGS), -1)) for leaf in jax.tree.leaves(students)], axis=1
        )
        gradients, drawn = {}, []
        for seed in range(3000):
            state, _ = self.step(self.with_history(baseline, SPREAD**2), self.raw, seed)
            distances = abs(students - flat(state.student.params)).max(axis=1)
            assert distances.min() < 1e-12
            drawn.append(distances.argmin())
            gradients[drawn[-1]] = self.shipped_gradient(state)
            if len(gradients) == len(LABELINGS) and seed >= 300:
                break
        weights = np.asarray(chances(self.probabilities(self.state.teacher.params)))
        counts = np.bincount(drawn, minlength=len(LABELINGS))
        assert np.sum((counts - len(drawn) * weights) ** 2 / (len(drawn) * weights)) < 60  # chi-square, 26 degrees
        return sum(weight * gradients[number] for number, weight in enumerate(weights))

    def _loss(self, params, images, targets, smoothing):
        targets = (1 - smoothing) * targets + smoothing / CLASSES
        return -jnp.mean(
            jnp.sum(targets * jax.nn.log_softmax(self._logits(self.state.student, params, images)), axis=1)
        )

    def _mixup_loss(self, params, labeling):
        _, key = jax.random.split(jax.random.fold_in(np.zeros(2, np.uint32), 0))  # of the method, at step 0 of seed 0
        shares = symmetric_beta(view_key(key, "mixup"), 0.75, IMAGES)
        share = shares[:, None, None, None]
        blends = jax.jit(lambda a, b: share * pixels(a) + (1 - share) * pixels(b))(
            self.raw.unlabeled, self.raw.labeled[:IMAGES]
        )
        targets = shares[:, None] * labeling + (1 - shares[:, None]) * jax.nn.one_hot(self.raw.labels[:IMAGES], CLASSES)
        return self._loss(params, blends, targets, 0)

    def _logits(self, learner, params, images):
        variables = learner.weights() | {"params": params | learner.frozen}
        inputs = pixels(images) if images.dtype == np.uint8 else images
        return learner.network.apply(variables, inputs, train=True, mutable="batch_stats")[0]


@jax.jit
def pixels(images):
    return images.astype(jnp.float32) / 255


def chances(probabilities):
    """Equation 4: the probability of each labeling."""
    return probabilities[np.arange(IMAGES), np.array(LABELINGS)].prod(axis=1)


def relative_error(estimate, truth):
    assert np.linalg.norm(truth) > 0
    return np.linalg.norm(estimate - truth) / np.linalg.norm(truth)


def exact_error(tiny, labeled_loss_of):
    probabilities = tiny.probabilities(tiny.state.teacher.params)
    slope = jax.jit(jax.grad(tiny.loss_of_soft_student))(probabilities)
    centred = IMAGES * (slope - jnp.sum(probabilities * slope, axis=1, keepdims=True))
    scale = 0.1 / np.sqrt(np.mean(centred**2))  # as docs/method.md states it
    state, _ = tiny.step(tiny.state, tiny.raw)
    return relative_error(tiny.shipped_gradient(state), scale * tiny.equation_2(labeled_loss_of))


def sampled_error(tiny, baseline=0.0):
    scale = 0.1 / SPREAD / IMAGES  # as docs/method.md states it
    return relative_error(tiny.shipped_expectation(baseline), scale * tiny.equation_2(tiny.loss_of_expected_student))


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "optax:sgd(momentum=0.5)"])
def test_exact_is_the_gradient_of_equation_2(optimizer):
    tiny = Tiny("exact", optimizer, rate=0.25)
    assert exact_error(tiny, tiny.loss_of_expected_student) < 1e-10


@pytest.mark.slow
def test_exact_holds_through_batch_norm_and_label_smoothing():
    changes = {"student.arch": "cnn2", "teacher.arch": "cnn2", "student.label_smoothing": 0.125}
    tiny = Tiny("exact", "nesterov", rate=0.25, **changes)
    assert exact_error(tiny, tiny.loss_of_soft_student) < 1e-9


def test_exact_holds_for_sharpened_labels_and_a_student_that_sees_the_true_ones():
    tiny = Tiny("exact", "nesterov", rate=0.25, **{"method.label_temperature": 0.5, "method.labeled_weight": 0.75})
    assert exact_error(tiny, tiny.loss_of_expected_student) < 1e-10


@pytest.mark.parametrize("threshold", ["fixed", pytest.param("adaptive", marks=pytest.mark.slow)])
def test_exact_holds_with_mixup_and_a_confidence_threshold(threshold):
    plain = Tiny("exact", "sgd", rate=0.25)
    confidences = np.sort(plain.probabilities(plain.state.teacher.params).max(axis=1))
    limit = confidences[:2].mean()  # which leaves out one image of the three
    key = {"fixed": {"method.label_threshold": limit}, "adaptive": {"method.adaptive_threshold_decay": 0.5}}[threshold]
    tiny = Tiny("exact", "sgd", rate=0.25, **key, **{"method.mixup_weight": 0.5})
    if threshold == "adaptive":
        seen = {"confidence": limit, "mean_prediction": jnp.ones(CLASSES) / 3, "histogram": jnp.ones(CLASSES) / 3}
        tiny.state = tiny.state.replace(memory=tiny.state.memory | {"thresholds": seen})
    assert tiny.confident().sum() == 2
    assert exact_error(tiny, tiny.loss_of_expected_student) < 1e-6  # the two round the pixels apart


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "changes"),
    [
        ("adamw", {}),
        ("muon", {}),
        ("optax:lamb(eps_root=1e-16)", {"student.clip_norm": 2**-7}),
        ("nesterov", {"student.clip_norm": 2**-7}),
        ("nesterov", {"student.freeze": "backbone"}),
    ],
)
def test_exact_differentiates_the_students_own_update(optimizer, changes):
    tiny = Tiny("exact", optimizer, rate=2**-4, **changes)
    assert exact_error(tiny, tiny.loss_of_soft_student) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "optimizer"),
    [
        ("dot", "sgd"),
        ("dot", "nesterov"),
        ("dot", "optax:sgd(momentum=0.5)"),
        ("taylor", "nesterov"),
        ("taylor", "muon"),
    ],
)
def test_the_expectation_over_all_labelings_is_the_gradient_to_first_order(estimator, optimizer):
    coarse, fine = (sampled_error(Tiny(estimator, optimizer, rate)) for rate in (2**-10, 2**-14))
    assert fine < 1e-3
    assert fine < coarse / 8  # the error shrinks with the rate


def test_the_baseline_adds_no_bias():
    assert sampled_error(Tiny("dot", "sgd", 2**-14), baseline=0.5) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "expected"), [(-1, 2), (0, 1)], ids=["sign flipped", "term dropped"])
def test_these_checks_catch_a_broken_feedback(factor, expected, monkeypatch, request):
    def broken(*arguments):
        right = feedback.estimate(*arguments)
        return feedback.Feedback(right.h, lambda logits: factor * right.loss(logits))

    jit_step.cache_clear()
    request.addfinalizer(jit_step.cache_clear)
    monkeypatch.setattr(coaching, "estimate", broken)
    tiny = Tiny("exact", "sgd", rate=0.25)
    assert exact_error(tiny, tiny.loss_of_expected_student) == pytest.approx(expected, abs=1e-6)
    assert sampled_error(Tiny("dot", "sgd", 2**-14)) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
@pytest.mark.parametrize("estimator", ["cosine", "discrete"])
def test_h_and_the_teachers_step_follow_their_definitions(estimator, optimizer):
    tiny = Tiny(estimator, optimizer, rate=0.25, **{"method.labels": "argmax", "method.baseline_decay": 0.75})
    before, teacher = tiny.state.student.params, tiny.state.teacher.params
    labels = jax.nn.one_hot(tiny.probabilities(teacher).argmax(axis=1), CLASSES)
    after = tiny.student_after(labels)
    if estimator == "cosine":
        g_u, g_l = (
            flat(jax.grad(tiny._loss)(before, tiny.raw.unlabeled, labels, 0)),
            flat(jax.grad(tiny.labeled_loss)(after)),
        )
        h = g_u @ g_l / np.linalg.norm(g_u) / np.linalg.norm(g_l)
        coefficient = h - 0.25
    else:
        h = 1 if tiny.labeled_loss(after) < tiny.labeled_loss(before) else -0.1
        coefficient = 0.3 * h

    state, metrics = tiny.step(tiny.with_history(0.25, 1.0), tiny.raw)
    cross_entropy = jax.grad(lambda p: -jnp.sum(labels * jnp.log(tiny.probabilities(p))) / IMAGES)(teacher)
    assert metrics["h"] == pytest.approx(h, rel=1e-10)
    assert relative_error(tiny.shipped_gradient(state), coefficient * flat(cross_entropy)) < 1e-10
    assert state.memory["feedback"][:2] == pytest.approx(
        (0.75 * 0.25 + 0.25 * h, 0.75 + 0.25 * (h - 0.25) ** 2), rel=1e-10
    )
