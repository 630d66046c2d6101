"""The small networks beside timm's, and a student's ONNX file beside its teacher's.

    python -m benchmarks.speed.students timm PHOTOS    # first: pip install torch timm
    python -m benchmarks.speed.students step           # likewise
    python -m benchmarks.speed.students onnx TEACHER.onnx STUDENT.onnx ...

timm  the published weights' predictions on every image below PHOTOS, ours beside timm's, from the same pixels
step  one step of `distill` with its defaults, beside the same in PyTorch, in turns
onnx  milliseconds an image in ONNX Runtime, on one thread
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support.timing import hardware

REPOS = ("timm/mobilenetv3_small_100.lamb_in1k", "timm/efficientnet_b0.ra_in1k")
_STEPS_A_TURN = 8
_TURNS = 5
_WIDTH = 128  # of the teacher's features
_CLASSES = 6
_steps: dict[bool, Callable[[], None]] = {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("timm", "step", "onnx"))
    parser.add_argument("paths", nargs="*", type=Path)
    arguments = parser.parse_args()
    print(json.dumps(hardware()))
    # A process of its own keeps our allocator setting from PyTorch.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as torch_process:
        if arguments.what == "timm":
            compare_predictions(arguments.paths[0], torch_process)
        elif arguments.what == "step":
            compare_steps(torch_process)
    for file in arguments.paths if arguments.what == "onnx" else ():
        print(json.dumps({"file": str(file), "megabytes": file.stat().st_size / 1e6, "milliseconds": time_onnx(file)}))


def compare_predictions(photos: Path, torch_process: ProcessPoolExecutor) -> None:
    from coaching_jax.data.folders import list_images
    from coaching_jax.inference.forward import Inference
    from coaching_jax.training.loading import load_model

    for repo in REPOS:
        model = load_model(f"hf:{repo}")
        pixels = list_images(photos).decoded(model.framing).pixels
        ours = np.array([outputs.logits for _, outputs in Inference(model).stream(enumerate(pixels))])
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


def compare_steps(torch_process: ProcessPoolExecutor) -> None:
    import jax
    from coaching_jax.apps.distill.teaching import Classroom

    from coaching_jax.apps.distill.recipe import distill_request
    from coaching_jax.apps.distill.source import FramedImages, Lessons
    from coaching_jax.apps.features.logistic import Linear
    from coaching_jax.apps.fit.dataset import summary
    from coaching_jax.data.copies import with_digests
    from coaching_jax.data.table import ImageTable
    from coaching_jax.support import process
    from coaching_jax.training.mesh import make_mesh

    process.keep_freed_memory()
    request, start = distill_request({}, 0)
    settings = request.settings
    random = np.random.default_rng(0)
    rows = np.arange(32)
    images = random.integers(0, 256, (len(rows), 64, 64, 3), np.uint8)
    table = ImageTable.of_list("made up", images, [str(row % _CLASSES) for row in rows])
    table = with_digests(table)
    features = random.standard_normal((len(rows), _WIDTH), np.float32)
    head = Linear(features[:_CLASSES].T / _WIDTH, np.zeros(_CLASSES, np.float32))
    with tempfile.TemporaryFile() as file:
        framed = FramedImages(table, rows, settings.data.training_framing(3), file)
        lessons = Lessons(summary(table), framed, features, table.labels, rows, rows)
        classroom = Classroom(settings, lessons.summary, make_mesh(), head)
        states = [classroom.state_from(classroom.first_weights(lessons, start))]
        stepper = classroom.stepper(lessons)
        shape = (settings.unlabeled_batch_size, 3, settings.data.image_size, settings.data.image_size)
        seconds: dict[str, list[float]] = {}
        with stepper.calls(0) as calls:

            def step() -> None:
                states.append(jax.block_until_ready(stepper.take(states.pop(), next(calls))[0]))

            for _ in range(1 + _TURNS):  # the first warms up
                seconds.setdefault("ours", []).append(timeit.timeit(step, number=_STEPS_A_TURN))
                for name, channels_last in (("PyTorch", False), ("PyTorch, channels-last", True)):
                    seconds.setdefault(name, []).append(torch_process.submit(time_torch, shape, channels_last).result())
    for name, turns in seconds.items():
        each = [1000 * turn / _STEPS_A_TURN for turn in turns[1:]]
        print(f"{name}: {statistics.median(each):.0f} ms a step ({min(each):.0f}-{max(each):.0f}).")


def time_torch(shape: tuple[int, ...], channels_last: bool) -> float:
    if channels_last not in _steps:
        _steps[channels_last] = torch_step(shape, channels_last)
    return timeit.timeit(_steps[channels_last], number=_STEPS_A_TURN)


def torch_step(shape: tuple[int, ...], channels_last: bool) -> Callable[[], None]:
    """With the same frozen layers, fixed statistics, losses and optimizer. Unlike ours, it augments no image."""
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
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    images = np.zeros((1, *session.get_inputs()[0].shape[1:]), np.uint8)
    return round(
        1000 * statistics.median(timeit.repeat(lambda: session.run(None, {"images": images}), repeat=21, number=1)), 1
    )


if __name__ == "__main__":
    main()
