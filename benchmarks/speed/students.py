"""Compares the students of `distill` with timm's networks, and times their ONNX files.

    python -m benchmarks.speed.students timm PHOTOS
    python -m benchmarks.speed.students step [--config.KEY=VALUE ...]
    python -m benchmarks.speed.students onnx TEACHER.onnx STUDENT.onnx ...

timm  compares our predictions with timm's, from the same published weights and pixels, on every image below PHOTOS
step  times the step of `distill`, in turns with its default step in PyTorch if that is installed
onnx  times one image in ONNX Runtime, on one thread

For the comparisons: pip install torch timm
"""

import functools
import json
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
import onnxruntime

from benchmarks.support.arguments import make_parser, parse_with_overrides
from benchmarks.support.hardware import hardware
from benchmarks.support.timing import is_installed, median_and_range, separate_process, take_turns
from coaching_jax.apps.distill.recipe import distill_request
from coaching_jax.apps.distill.source import DistillationSource, FramedImages
from coaching_jax.apps.distill.student import DistillationBuilder
from coaching_jax.apps.features.logistic import Linear
from coaching_jax.apps.fit import dataset
from coaching_jax.data.copies import with_digests
from coaching_jax.data.folders import list_images
from coaching_jax.data.settings import Framing
from coaching_jax.data.table import ImageTable
from coaching_jax.inference.forward import Inference
from coaching_jax.support import process
from coaching_jax.training.loading import load_model
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.trainer import Trainer

REPOS = ("timm/mobilenetv3_small_100.lamb_in1k", "timm/efficientnet_b0.ra_in1k")
_STEPS_PER_TURN = 8
_ROUNDS = 5
_WIDTH = 128  # of the teacher's features
_CLASSES = 6


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("what", choices=("timm", "step", "onnx"))
    parser.add_argument("paths", nargs="*", type=Path)
    arguments, overrides = parse_with_overrides(parser)
    if arguments.what != "step" and not arguments.paths:
        parser.error(f"`{arguments.what}` needs a path")
    if arguments.what == "timm" and not is_installed("torch", "timm"):
        parser.error("first: pip install torch timm")
    print(json.dumps(hardware()))
    if arguments.what == "timm":
        compare_predictions(arguments.paths[0])
    elif arguments.what == "step":
        compare_steps(overrides)
    else:
        for file in arguments.paths:
            megabytes = file.stat().st_size / 1e6
            print(json.dumps({"file": str(file), "megabytes": megabytes, "milliseconds": time_onnx(file)}))


def compare_predictions(photos: Path) -> None:
    for repo in REPOS:
        model = load_model(f"hf:{repo}")
        pixels = list_images(photos).decoded(model.framing).pixels
        ours = np.array([outputs.logits for _, outputs in Inference(model).stream(enumerate(pixels))])
        with separate_process() as torch_process:
            theirs = torch_process.submit(logits_in_timm, repo, pixels).result()
        same = int(np.sum(ours.argmax(axis=1) == theirs.argmax(axis=1)))
        print(f"{repo}: the same class for {same} of {len(ours)}; logits within {abs(ours - theirs).max():.1e}.")


def logits_in_timm(repo: str, pixels: np.ndarray) -> np.ndarray:
    import timm
    import torch

    network = timm.create_model(f"hf_hub:{repo}", pretrained=True).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[name]) for name in ("mean", "std"))
    with torch.inference_mode():
        return network(((torch.from_numpy(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)).numpy()


def compare_steps(overrides: dict[str, str]) -> None:
    process.keep_freed_memory()  # as the command line does
    request, pretrained = distill_request(overrides, 0)
    settings = request.settings
    with tempfile.TemporaryFile() as file, separate_process() as torch_process:
        source = made_up_source(settings.data.training_framing(3), file)
        teacher_head = Linear(source.features[:_CLASSES].T / _WIDTH, np.zeros(_CLASSES, np.float32))
        builder = DistillationBuilder(settings, source.summary, make_mesh(), teacher_head)
        state = builder.start(source, pretrained)
        trainer = Trainer(settings, source, builder.mesh, state)
        shape = (settings.unlabeled_batch_size, 3, settings.data.image_size, settings.data.image_size)
        with trainer.calls() as calls:

            def step() -> None:
                nonlocal state
                state, _ = jax.block_until_ready(trainer.take(state, next(calls)))

            arms = {"ours": lambda: milliseconds_per_step(step)}
            if is_installed("torch", "timm"):
                arms["PyTorch"] = lambda: torch_process.submit(time_torch, shape, False).result()
                arms["PyTorch, channels-last"] = lambda: torch_process.submit(time_torch, shape, True).result()
            take_turns(arms, rounds=1)  # to warm up
            milliseconds = take_turns(arms, _ROUNDS)
    for name, turns in milliseconds.items():
        print(f"{name}: {median_and_range(turns, 1)} ms a step.")


def made_up_source(framing: Framing, file: IO[bytes]) -> DistillationSource:
    """Returns random images, with random features in place of a teacher's."""
    random = np.random.default_rng(0)
    rows = np.arange(32)
    images = random.integers(0, 256, (len(rows), 64, 64, 3), np.uint8)
    table = with_digests(ImageTable.of_list("made up", images, [str(row % _CLASSES) for row in rows]))
    features = random.standard_normal((len(rows), _WIDTH), np.float32)
    framed = FramedImages(table, rows, framing, file)
    return DistillationSource(dataset.summary(table), framed, features, table.labels, labeled=rows, pool=rows)


def milliseconds_per_step(step: Callable[[], None]) -> float:
    return 1000 * timeit.timeit(step, number=_STEPS_PER_TURN) / _STEPS_PER_TURN


def time_torch(shape: tuple[int, ...], channels_last: bool) -> float:
    return milliseconds_per_step(torch_step(shape, channels_last))


@functools.cache
def torch_step(shape: tuple[int, ...], channels_last: bool) -> Callable[[], None]:
    """Returns a step with our frozen layers, fixed statistics, losses and optimizer. It augments no image."""
    import timm
    import torch
    from torch.nn import functional

    layout: Any = torch.channels_last if channels_last else torch.contiguous_format
    network = timm.create_model(f"hf_hub:{REPOS[0]}", pretrained=True, num_classes=_CLASSES + _WIDTH)
    network = network.eval().to(memory_format=layout)
    for layer in (network.conv_stem, network.bn1, network.blocks[0], network.blocks[1], network.blocks[2][0]):
        layer.requires_grad_(False)
    optimizer = torch.optim.AdamW([weights for weights in network.parameters() if weights.requires_grad], 1e-5)
    images = torch.randn(shape).to(memory_format=layout)
    features = torch.randn(shape[0], _WIDTH)

    def step() -> None:
        logits, probe = network(images).split([_CLASSES, _WIDTH], dim=1)
        loss = functional.cross_entropy(logits, features[:, :_CLASSES].softmax(dim=1))
        (loss - 4 * functional.cosine_similarity(probe, features).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def time_onnx(file: Path) -> float:
    """Returns the median milliseconds for one image."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    images = np.zeros((1, *session.get_inputs()[0].shape[1:]), np.uint8)
    seconds = timeit.repeat(lambda: session.run(None, {"images": images}), repeat=21, number=1)
    return round(1000 * statistics.median(seconds), 3)


if __name__ == "__main__":
    main()
