"""Classifies images with an exported model: python onnx_predict.py MODEL.onnx IMAGE...

It needs only: pip install onnxruntime pillow
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def preprocess(image: Image.Image, framing: dict) -> np.ndarray:
    """Converts, crops and resizes an image as the model's training images were."""
    is_deep_colour = len(image.getbands()) > 1 and ";16" in str(image.tile)
    if is_deep_colour and framing["depth"]["integers"] != [0, 65535]:
        sys.exit(f"{image.filename} has 16-bit colour, and Pillow drops the low bits, which this model needs.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # gray, of more than 8 bits
        image = Image.fromarray(to_uint8(np.asarray(image), framing["depth"]))
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = on_white.convert("L" if framing["channels"] == 1 else "RGB")
    sides = np.array(image.size if framing["whole"] else [min(image.size)] * 2) * framing["crop"]
    corner = (image.size - sides) / 2
    size = framing["size"]
    return np.atleast_3d(image.resize((size, size), Image.Resampling.BICUBIC, (*corner, *(corner + sides))))


def to_uint8(values: np.ndarray, depth: dict) -> np.ndarray:
    if values.dtype.kind == "f":
        black, white = depth["floats"]
        levels = np.round(255 * (np.nan_to_num(values, nan=black) - black) / (white - black))
    else:
        black, white = depth["integers"]
        levels = (values.astype(float) - black) * 256 // (white - black + 1)
    return levels.clip(0, 255).astype(np.uint8)


model, *files = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
metadata = session.get_modelmeta().custom_metadata_map
classes = json.loads(metadata["classes"])
for file in files:
    image = preprocess(Image.open(file), json.loads(metadata["framing"]))
    (probabilities,) = session.run(None, {"images": image[None]})[0]
    print(file, classes[probabilities.argmax()], f"{probabilities.max():.4f}", sep="\t")
