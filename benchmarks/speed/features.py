"""An encoder's features in float32, ours beside transformers': images a second, and the largest difference.

    python -m benchmarks.speed.features PHOTOS [--encoder=dinov2|siglip] [--images=32] [--rounds=5]

Both get the same framed uint8 images, and take turns. For SigLIP, the text towers are compared too.
First: pip install torch transformers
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

from benchmarks.support.timing import hardware

REPOS = {"dinov2": "facebook/dinov2-small", "siglip": "google/siglip-base-patch16-224"}
TEXTS = ["a photo of cardboard.", "A leaf with Gray-Spot, up close!"]
_theirs: Any = None


def main() -> None:
    from coaching_jax.apps.features.projection import to_unit_length
    from coaching_jax.apps.features.text import encode_texts
    from coaching_jax.data.folders import list_images
    from coaching_jax.data.settings import Framing
    from coaching_jax.experiment.preparing import prepare_process
    from coaching_jax.inference.forward import Inference
    from coaching_jax.training.loading import load_model

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--encoder", choices=REPOS, default="dinov2")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    prepare_process()
    repo = REPOS[arguments.encoder]
    model = dataclasses.replace(load_model(f"hf:{repo}"), framing=Framing(224))
    pixels = list_images(arguments.photos).decoded(model.framing, np.arange(arguments.images)).pixels
    inference, rates, values = Inference(model), {}, {}
    # A process of its own keeps our allocator setting from PyTorch.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        arms = {"ours": lambda: np.array([row.features for _, row in inference.stream(enumerate(pixels))])}
        arms |= {f"torch_batch_{n}": lambda n=n: process.submit(in_torch, repo, pixels, n).result() for n in (4, 32)}
        for _ in range(1 + arguments.rounds):  # the first warms up
            for name, arm in arms.items():
                started, values[name] = time.perf_counter(), arm()
                rates.setdefault(name, []).append(round(len(pixels) / (time.perf_counter() - started), 2))
        differences = {
            "images": float(abs(to_unit_length(values["ours"]) - to_unit_length(values["torch_batch_4"])).max())
        }
        if arguments.encoder == "siglip":
            theirs = process.submit(texts_in_torch, repo).result()
            differences["texts"] = float(abs(to_unit_length(encode_texts(repo, TEXTS)) - to_unit_length(theirs)).max())
    medians = {name: statistics.median(rate[1:]) for name, rate in rates.items()}
    report = {"hardware": hardware(), "images_per_second": {name: rate[1:] for name, rate in rates.items()}}
    report |= {"medians": medians, "ratio_to_best": medians["ours"] / max(list(medians.values())[1:])}
    print(json.dumps(report | {"largest_difference_at_unit_length": differences}))


def in_torch(repo: str, pixels: np.ndarray, batch_size: int) -> np.ndarray:
    global _theirs
    import torch
    from torch.nn.functional import normalize
    from transformers import AutoModel

    device = "cuda" if torch.cuda.is_available() else "cpu"
    _theirs = _theirs or AutoModel.from_pretrained(repo).to(device).eval()
    is_siglip = repo == REPOS["siglip"]
    mean, std = torch.tensor([[0.5] * 3] * 2 if is_siglip else [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    rows = []
    with torch.inference_mode():
        for batch in torch.from_numpy(pixels).split(batch_size):
            images = ((batch / 255 - mean) / std).permute(0, 3, 1, 2).to(device)
            if is_siglip:
                rows.append(_theirs.vision_model(images).pooler_output)
            else:
                tokens = _theirs(images).last_hidden_state
                rows.append(torch.cat([normalize(tokens[:, 0]), normalize(tokens[:, 1:].mean(dim=1))], dim=1))
    return torch.cat(rows).cpu().numpy()


def texts_in_torch(repo: str) -> np.ndarray:
    import torch
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(repo)(TEXTS, padding="max_length", return_tensors="pt").input_ids
    with torch.inference_mode():
        return _theirs.text_model(tokens.to(_theirs.device)).pooler_output.cpu().numpy()


if __name__ == "__main__":
    main()
