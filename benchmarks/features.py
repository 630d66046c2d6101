"""DINOv2-S features in float32, ours beside transformers': images a second, and the largest difference.

    python benchmarks/features.py PHOTOS [--images=32] [--rounds=5]

Both get the same framed uint8 images, and take turns. First: pip install torch transformers
"""

import argparse
import dataclasses
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from arm import hardware

REPO = "facebook/dinov2-small"
_theirs: Any = None


def main() -> None:
    from coaching_jax.data.folders import list_images
    from coaching_jax.data.settings import Framing
    from coaching_jax.experiment.preparing import prepare_process
    from coaching_jax.inference.forward import Inference
    from coaching_jax.training.opening import load_model

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    prepare_process()
    model = dataclasses.replace(load_model(f"hf:{REPO}"), framing=Framing(224))
    pixels = list_images(arguments.photos).decoded(model.framing, np.arange(arguments.images)).pixels
    inference, rates, values = Inference(model), {}, {}
    # A process of its own keeps our allocator setting from PyTorch.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        arms = {"ours": lambda: np.array([row.features for _, row in inference.stream(enumerate(pixels))])}
        arms |= {f"torch_batch_{n}": lambda n=n: process.submit(in_torch, pixels, n).result() for n in (4, 32)}
        for _ in range(1 + arguments.rounds):  # the first warms up
            for name, arm in arms.items():
                started, values[name] = time.perf_counter(), arm()
                rates.setdefault(name, []).append(round(len(pixels) / (time.perf_counter() - started), 2))
    medians = {name: statistics.median(rate[1:]) for name, rate in rates.items()}
    report = {"hardware": hardware(), "images_per_second": {name: rate[1:] for name, rate in rates.items()}}
    report |= {"medians": medians, "ratio_to_best": medians["ours"] / max(list(medians.values())[1:])}
    print(json.dumps(report | {"largest_difference": float(abs(values["ours"] - values["torch_batch_4"]).max())}))


def in_torch(pixels: np.ndarray, batch_size: int) -> np.ndarray:
    global _theirs
    import torch
    from torch.nn.functional import normalize
    from transformers import Dinov2Model

    device = "cuda" if torch.cuda.is_available() else "cpu"
    _theirs = _theirs or Dinov2Model.from_pretrained(REPO).to(device).eval()
    mean, std, rows = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225]), []
    with torch.inference_mode():
        for batch in torch.from_numpy(pixels).split(batch_size):
            tokens = _theirs(((batch / 255 - mean) / std).permute(0, 3, 1, 2).to(device)).last_hidden_state
            rows.append(torch.cat([normalize(tokens[:, 0]), normalize(tokens[:, 1:].mean(dim=1))], dim=1))
    return torch.cat(rows).cpu().numpy()


if __name__ == "__main__":
    main()
