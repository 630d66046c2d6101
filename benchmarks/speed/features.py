"""Times an encoder in float32 beside the one in transformers, and compares their features.

    python -m benchmarks.speed.features PHOTOS [--encoder=dinov2|siglip] [--images=32] [--rounds=5]

Both get the same framed uint8 images, and take turns. For SigLIP, the text towers are compared too. Ours is timed alone
unless the other is installed: pip install torch transformers
"""

import dataclasses
import functools
import json
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support.arguments import make_parser
from benchmarks.support.hardware import hardware
from benchmarks.support.timing import is_installed, separate_process, take_turns
from coaching_jax.apps.features.projection import to_unit_length
from coaching_jax.apps.features.text import encode_texts
from coaching_jax.data.folders import list_images
from coaching_jax.data.settings import Framing
from coaching_jax.experiment.preparing import prepare_process
from coaching_jax.inference.forward import Inference
from coaching_jax.training.loading import load_model

REPOS = {"dinov2": "facebook/dinov2-small", "siglip": "google/siglip-base-patch16-224"}
TEXTS = ["a photo of cardboard.", "A leaf with Gray-Spot, up close!"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--encoder", choices=REPOS, default="dinov2")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    prepare_process()
    repo = REPOS[arguments.encoder]
    model = dataclasses.replace(load_model(f"hf:{repo}"), framing=Framing(224))
    pixels = list_images(arguments.photos).decoded(model.framing, np.arange(arguments.images)).pixels
    inference = Inference(model)

    def ours() -> np.ndarray:
        return np.array([outputs.features for _, outputs in inference.stream(enumerate(pixels))])

    if is_installed("torch", "transformers"):
        report = compare_with_torch(ours, repo, pixels, arguments.rounds)
    else:
        report = time_encoders({"ours": ours}, len(pixels), arguments.rounds)
    print(json.dumps({"hardware": hardware(), **report}))


def time_encoders(encoders: dict[str, Callable[[], np.ndarray]], images: int, rounds: int) -> dict[str, Any]:
    turns = {name: functools.partial(timeit.timeit, encode, number=1) for name, encode in encoders.items()}
    take_turns(turns, rounds=1)  # to warm up
    seconds = take_turns(turns, rounds)
    rates = {name: [round(images / turn, 2) for turn in seconds[name]] for name in encoders}
    return {"images_per_second": rates, "medians": {name: statistics.median(rates[name]) for name in encoders}}


def compare_with_torch(ours: Callable[[], np.ndarray], repo: str, pixels: np.ndarray, rounds: int) -> dict[str, Any]:
    with separate_process() as process:

        def theirs(batch_size: int) -> np.ndarray:
            return process.submit(images_in_torch, repo, pixels, batch_size).result()

        in_torch = {f"torch_batch_{size}": functools.partial(theirs, size) for size in (4, 32)}
        report = time_encoders({"ours": ours, **in_torch}, len(pixels), rounds)
        differences = {"images": largest_difference(ours(), theirs(4))}
        if repo == REPOS["siglip"]:
            their_texts = process.submit(texts_in_torch, repo).result()
            differences["texts"] = largest_difference(encode_texts(repo, TEXTS), their_texts)
    ratio = report["medians"]["ours"] / max(report["medians"][name] for name in in_torch)
    return report | {"ratio_to_best": ratio, "largest_difference_at_unit_length": differences}


def largest_difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(abs(to_unit_length(ours) - to_unit_length(theirs)).max())


@functools.cache
def torch_model(repo: str) -> Any:
    import torch
    from transformers import AutoModel

    return AutoModel.from_pretrained(repo).to("cuda" if torch.cuda.is_available() else "cpu").eval()


def images_in_torch(repo: str, pixels: np.ndarray, batch_size: int) -> np.ndarray:
    import torch
    from torch.nn.functional import normalize

    model = torch_model(repo)
    is_siglip = repo == REPOS["siglip"]
    mean, std = torch.tensor([[0.5] * 3] * 2 if is_siglip else [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    rows = []
    with torch.inference_mode():
        for batch in torch.from_numpy(pixels).split(batch_size):
            images = ((batch / 255 - mean) / std).permute(0, 3, 1, 2).to(model.device)
            if is_siglip:
                rows.append(model.vision_model(images).pooler_output)
            else:
                tokens = model(images).last_hidden_state
                rows.append(torch.cat([normalize(tokens[:, 0]), normalize(tokens[:, 1:].mean(dim=1))], dim=1))
    return torch.cat(rows).cpu().numpy()


def texts_in_torch(repo: str) -> np.ndarray:
    import torch
    from transformers import AutoTokenizer

    model = torch_model(repo)
    tokens = AutoTokenizer.from_pretrained(repo)(TEXTS, padding="max_length", return_tensors="pt").input_ids
    with torch.inference_mode():
        return model.text_model(tokens.to(model.device)).pooler_output.cpu().numpy()


if __name__ == "__main__":
    main()
