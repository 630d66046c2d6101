"""Decodes and crops training images in parallel, ahead of the step. What to read is decided elsewhere."""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from coaching_jax.data import images
from coaching_jax.data.settings import Framing

# For each image of a batch: its bytes, whether it is known to be stored upright, and the seed of its crop.
EncodedBatch = tuple[np.ndarray, np.ndarray, np.ndarray]
_SIGNATURE = (tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.bool), tf.TensorSpec([None, 2], tf.int64))
_JPEG = b"\xff\xd8\xff"


class Cropper:
    def __init__(self, framing: Framing, inception: bool) -> None:
        self._framing = framing
        self._size = framing.size
        self._inception = inception

    def stream(self, batches: Callable[[], Iterator[EncodedBatch]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each batch's uint8 images in order, and the rows that failed to decode."""
        raised: list[Exception] = []

        def guarded() -> Iterator[tuple[np.ndarray, ...]]:
            try:
                yield from map(tuple, batches())
            except Exception as error:  # TensorFlow would wrap it in a traceback of its own
                raised.append(error)

        dataset = tf.data.Dataset.from_generator(guarded, output_signature=_SIGNATURE).prefetch(2)
        dataset = dataset.map(self._crop_batch, num_parallel_calls=2, deterministic=True).prefetch(2)
        for count, rows, decoded in dataset:
            if len(rows) == count + 1:
                yield np.asarray(decoded)[:-1], np.empty(0, int)
            else:
                pixels = np.zeros((count, *decoded.shape[1:]), np.uint8)
                pixels[rows[:-1]] = decoded[:-1]
                yield pixels, np.setdiff1d(np.arange(count), rows)
        if raised:
            raise raised[0]

    def crop(self, image: np.ndarray, seed: np.ndarray) -> np.ndarray:
        """Crops and resizes one decoded image, outside the pipeline."""
        return self._resize(self._cut(tf.constant(image), tf.constant(seed))).numpy()

    def _crop_batch(self, contents: tf.Tensor, upright: tf.Tensor, seeds: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """A graph cannot catch an error, so images that fail are dropped, and the row numbers tell which."""
        count = tf.shape(contents, tf.int64)[0]
        examples = tf.data.Dataset.from_tensor_slices((tf.range(count), contents, upright, seeds))
        cropped = examples.map(self._crop_one, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True).ignore_errors()
        end = tf.data.Dataset.from_tensors((count, tf.zeros((self._size, self._size, 3), tf.uint8)))  # never empty
        return count, *cropped.concatenate(end).batch(count + 1).get_single_element()

    def _crop_one(
        self, row: tf.Tensor, content: tf.Tensor, upright: tf.Tensor, seed: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        def only_the_crop() -> tf.Tensor:
            return tf.io.decode_and_crop_jpeg(
                content, self._window(tf.io.extract_jpeg_shape(content), seed), channels=3
            )

        def through_pillow() -> tf.Tensor:
            image = tf.numpy_function(self._decode, [content], tf.uint8, stateful=False)
            return self._cut(tf.ensure_shape(image, (None, None, 3)), seed)

        # TensorFlow is fastest, but it reads only plain JPEG as a viewer would.
        plain = upright & (tf.strings.substr(content, 0, len(_JPEG)) == _JPEG)
        return row, self._resize(tf.cond(plain, only_the_crop, through_pillow))

    def _decode(self, content: bytes) -> np.ndarray:
        return np.asarray(images.decode(content, self._framing.depth))

    def _cut(self, image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        top, left, height, width = tf.unstack(self._window(tf.shape(image), seed))
        return image[top : top + height, left : left + width]

    def _window(self, shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Returns the crop's top, left, height and width. Inception's takes 8-100% of the area, at 3:4 to 4:3."""
        if not self._inception and self._framing.whole:
            return tf.concat([[0, 0], shape[:2]], axis=0)
        if not self._inception:
            side = tf.reduce_min(shape[:2])
            return tf.concat([(shape[:2] - side) // 2, [side, side]], axis=0)
        corner, extent, _ = tf.image.stateless_sample_distorted_bounding_box(
            shape,
            tf.zeros((1, 0, 4)),
            seed,
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            use_image_if_no_bounding_boxes=True,
        )
        return tf.concat([corner[:2], extent[:2]], axis=0)

    def _resize(self, crop: tf.Tensor) -> tf.Tensor:
        size = (self._size, self._size)
        side = (tf.reduce_max if self._framing.whole else tf.reduce_min)(tf.shape(crop)[:2])
        # Plain bilinear sampling is fast. Only past a factor of two does it skip pixels, or show their grid.
        resized = tf.case(
            [
                (side > 2 * self._size, lambda: tf.image.resize(crop, size, antialias=True)),
                (2 * side < self._size, lambda: tf.clip_by_value(tf.image.resize(crop, size, "bicubic"), 0, 255)),
            ],
            default=lambda: tf.image.resize(crop, size),
        )
        return tf.ensure_shape(tf.cast(resized + 0.5, tf.uint8), (*size, 3))
