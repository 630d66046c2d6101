"""The whole config as checked, typed, frozen values. Each section is defined beside the code that reads it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from coaching_jax.augment.views import AugmentSettings
from coaching_jax.core.batch import is_labeled
from coaching_jax.core.optimizers import NetworkSettings
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings
from coaching_jax.methods import METHODS, method_named, name_of_method
from coaching_jax.methods.interface import Method
from coaching_jax.methods.supervised import Supervised
from coaching_jax.models import make_backbone
from coaching_jax.support import schema
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.import_paths import note_given
from coaching_jax.support.schema import Count, ImportPath, NonNegative, OptionalImageSize, PositiveCount, Range
from coaching_jax.training.mesh import Sharding

# These change no weight, so they may differ when a run resumes.
_LOGGING_KEYS = ("preset", "log_every", "eval_every", "checkpoint_every", "keep_checkpoints", "profile_steps")
FREE_KEYS = frozenset(
    {*_LOGGING_KEYS, "keep_every", "metric_writer", "stop_on_collapse", "steps_per_call", "remat", "sharding"}
)


@dataclasses.dataclass(frozen=True)
class FinetuneSettings:
    steps: PositiveCount = 5000
    lr: NonNegative = 3e-5
    batch_size: PositiveCount = 512
    image_size: OptionalImageSize = 0
    fixres: bool = False
    between_rounds: bool = False


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keys of a config. docs/config.md describes each."""

    steps: PositiveCount = 1000
    steps_per_call: PositiveCount = 1
    log_every: PositiveCount = 100
    eval_every: PositiveCount = 1000
    checkpoint_every: PositiveCount = 1000
    # With a second checkpoint, a damaged one costs only the steps between them.
    keep_checkpoints: Annotated[int, Range(2, 2**31 - 1, "a whole number, 2 or more")] = 3
    keep_every: Count = 0  # 0: only the last few are kept
    select: Literal["best", "last"] = "best"
    stop_on_collapse: bool = True
    profile_steps: Count = 0
    metric_writer: Literal[""] | ImportPath = ""
    sharding: Sharding = "replicated"
    preset: str = ""
    seed: Count = 0
    batch_size: PositiveCount = 128
    unlabeled_batch_size: Count = 0  # 0: as many as batch_size
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: bool = False
    start_on_labels: Count = 0
    start_lr: NonNegative = 0.0  # 0: student.lr
    end_on_labels: Count = 0
    start_from_teacher: bool = False
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    augment: AugmentSettings = dataclasses.field(default_factory=AugmentSettings)
    student: NetworkSettings = dataclasses.field(default_factory=lambda: NetworkSettings(ema_decay=0.99))
    teacher: NetworkSettings = dataclasses.field(default_factory=NetworkSettings)
    method: Method = dataclasses.field(default_factory=METHODS["coaching"])
    finetune: FinetuneSettings = dataclasses.field(default_factory=FinetuneSettings)

    def __post_init__(self) -> None:
        for role, network in (("student", self.student), ("teacher", self.teacher)):
            network.check(role)
            if not make_backbone(network.arch).drops_blocks and network.dropblock:  # an unknown one is refused too
                raise UserError(f"dropblock needs a ResNet or a WideResNet, and {network.arch} is neither.")
            if network.freeze == "first_layers" and not make_backbone(network.arch).first_layers:
                raise UserError(
                    f"freeze=first_layers needs a ResNet, a MobileNetV3 or an EfficientNet: not {network.arch}."
                )
        note_given(self.data.name)  # it is imported only when the data is opened
        note_given(self.metric_writer)  # it is imported only when the run trains
        self.method.check(self.student, self.teacher)
        if self.start_from_teacher:
            self._check_start_from_teacher()

    def _check_start_from_teacher(self) -> None:
        if self.method.teacher == "none":
            raise UserError(f"start_from_teacher needs a method with a teacher, and {self.method_name} has none.")
        if self.student.init != "none":
            raise UserError("The student has one start: set student.init=none, or start_from_teacher=false.")
        if self.student.arch != self.teacher.arch:
            raise UserError("start_from_teacher copies the teacher's weights: student.arch must be teacher.arch.")
        if self.student.image_size != self.teacher.image_size:
            raise UserError("With start_from_teacher, student.image_size must be teacher.image_size.")

    @classmethod
    def of_method(cls, name: str) -> "Settings":
        return cls(method=method_named(name)())

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "Settings":
        """Keys that `config` leaves out take their defaults."""
        given = flatten_dict(dict(config), sep=".")
        defaults = cls.of_method(str(given.get("method.name", "coaching")))
        known = defaults.to_flat_dict()
        for key in given:
            if key not in known:
                raise unknown("config key", key, known)
        return schema.replace(defaults, {key: value for key, value in given.items() if key != "method.name"})

    def to_dict(self) -> dict[str, Any]:
        config = dataclasses.asdict(self)
        return {**config, "method": {"name": self.method_name, **config["method"]}}

    def to_flat_dict(self) -> dict[str, Any]:
        """Returns the config with dotted keys."""
        return flatten_dict(self.to_dict(), sep=".")

    def reseeded(self, offset: int) -> "Settings":
        """Returns the settings of a run with other first weights, batches and labeled images."""
        return schema.replace(self, {"seed": self.seed + offset, "data.split_seed": self.data.split_seed + offset})

    @property
    def method_name(self) -> str:
        return name_of_method(type(self.method))

    @property
    def networks(self) -> dict[str, NetworkSettings]:
        return {"student": self.student} | ({} if self.method.teacher == "none" else {"teacher": self.teacher})

    @property
    def method_steps(self) -> range:
        """The steps that the method takes. Before and after them, the student trains on the labels alone."""
        longest = self.steps // 3  # so that a shortened run is still a run of its method
        return range(min(self.start_on_labels, longest), self.steps - min(self.end_on_labels, longest))

    def sampler(self, mesh: Mesh) -> Sampler:
        """It draws this host's share of each batch, among the hosts that the mesh spans."""
        hosts = sorted({device.process_index for device in mesh.devices.flat})
        host = hosts.index(jax.process_index())
        return Sampler(self.seed, self.batch_size, self.unlabeled_per_step, host, len(hosts))

    def random_key(self, purpose: Literal["weights", "steps"]) -> np.ndarray:
        of_weights, of_steps = _two_keys(self.seed)
        return of_weights if purpose == "weights" else of_steps

    @property
    def check_every(self) -> int:
        """How often the watch scores the labeled images: about twelve times a run, at steps that are logged anyway."""
        wanted = min(max(self.steps // 12, 100), 2500)
        return self.log_every * max(wanted // self.log_every, 1)

    def is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.steps

    def keeps(self, step: int) -> bool:
        """Whether a checkpoint of this step is saved for good."""
        return self.keep_every > 0 and step % self.keep_every == 0

    def steps_in_call(self, step: int) -> int:
        """A call ends early where something is due, so intervals need not be multiples of `steps_per_call`."""
        intervals = (self.log_every, self.eval_every, self.checkpoint_every, self.keep_every)
        until_due = (every - step % every for every in intervals if every)
        return min(self.steps_per_call, self.steps - step, *until_due)

    def on_labels_alone(self) -> "Settings":
        """The settings that train the same student on the labels alone."""
        return dataclasses.replace(
            self, method=Supervised(), start_on_labels=0, end_on_labels=0, start_from_teacher=False
        )

    def of_first_stage(self) -> "Settings":
        """The settings of a run whose every step is like those of `start_on_labels`."""
        changes = {"batch_size": sum(self.batch_sizes.values()), "student.lr": self.start_lr or self.student.lr}
        return schema.replace(self.on_labels_alone(), changes)

    def of_finetuning(self, student: str) -> "Settings":
        """The settings that fine-tune the model named `student` on the labels (Section 3, detail 6).

        The paper gives no recipe. This one has a small constant rate, the strong view, and no decay or dropout.
        """
        recipe = self.finetune
        changes: dict[str, Any] = {
            "steps": recipe.steps,
            "batch_size": recipe.batch_size,
            "eval_every": min(self.eval_every, max(1, recipe.steps // 10)),
            "select": "best",  # among them the student as it came, so fine-tuning never validates worse
            "augment.labeled": "strong",
            "augment.cutmix": 0,
            "student.init": student,
            "student.lr": recipe.lr,
            "student.schedule": "constant",
            **{f"student.{key}": 0 for key in ("weight_decay", "dropout", "dropblock", "warmup_steps", "wait_steps")},
            "teacher.init": "none",
        }
        if recipe.image_size:
            changes |= {"data.image_size": recipe.image_size, "data.eval_size": 0, "student.image_size": 0}
        if recipe.fixres:
            # FixRes (Touvron et al., 2019): the last layer and BatchNorm adapt to images as they are tested.
            changes |= {"student.freeze": "backbone_weights", "augment.labeled": "weak", "augment.crop": 0}
            changes |= {"data.eval_crop": 1}
        return schema.replace(self.on_labels_alone(), changes)

    def of_teacher_alone(self) -> "Settings":
        """The settings of the run that trains a teacher on the labels, for a method that needs one."""
        # Another seed, or the student would start from the very weights that the teacher did.
        return dataclasses.replace(self.on_labels_alone(), student=self.teacher, seed=self.seed ^ 2**30)

    @property
    def unlabeled_per_step(self) -> int:
        return 0 if all(map(is_labeled, self.method.views)) else self.unlabeled_batch_size or self.batch_size

    @property
    def batch_sizes(self) -> dict[str, int]:
        return {"batch_size": self.batch_size, "unlabeled_batch_size": self.unlabeled_per_step}

    def changes_from(self, stored: "Settings") -> dict[str, str]:
        """Returns a line of text for each key that differs, apart from those that change no weight."""
        before = stored.to_flat_dict()
        now = self.to_flat_dict()
        return {
            key: f"  {key}: {before.get(key, 'unset')!r} -> {now.get(key, 'unset')!r}"
            for key in {**before, **now}
            if key not in FREE_KEYS and before.get(key) != now.get(key)
        }

    def check_resumes(self, stored: "Settings", where: object, also_free: tuple[str, ...] = ()) -> None:
        """Refuses to carry on a run that was started with other settings."""
        changes = [line for key, line in self.changes_from(stored).items() if key not in also_free]
        if changes:
            raise UserError(
                "\n".join([f"{where} holds a run with another config. Use a new directory, or undo:", *changes])
            )


@functools.cache
def _two_keys(seed: int) -> np.ndarray:
    with jax.ensure_compile_time_eval():  # they are asked for while shapes are being traced, too
        return np.asarray(jax.random.split(jax.random.PRNGKey(seed)))
