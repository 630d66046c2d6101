"""Zero-shot classification: SigLIP's text encoder turns each class's prompt into a direction in feature space."""

import string
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from coaching_jax.apps.features.cache import open_cache
from coaching_jax.apps.features.projection import to_unit_length
from coaching_jax.data.copies import content_digest
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.models.hub.files import find_file
from coaching_jax.models.hub.transformers import read_text_tower
from coaching_jax.models.network import full_precision
from coaching_jax.models.transformer import TEXT_TOKENS
from coaching_jax.support import compiler
from coaching_jax.support.errors import UserError
from coaching_jax.training.loading import hub_repo

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_BATCH_SIZE = 4


def text_kernel(siglip: StoredModel, texts: Sequence[str]) -> np.ndarray:
    """Returns the matrix, of shape (features, texts), that maps unit features to SigLIP's logits without the bias."""
    digests = [content_digest(text.encode(errors="backslashreplace")) for text in texts]
    with open_cache(f"texts-{siglip.sha256}") as cache:
        vectors = {digest: cache.get(digest) for digest in digests}
        missing = {digest: text for digest, text in zip(digests, texts, strict=True) if vectors[digest] is None}
        if missing:
            computed = encode_texts(hub_repo(siglip.origin), list(missing.values()))
            for digest, vector in zip(missing, computed, strict=True):
                cache.put(digest, vector)
                vectors[digest] = vector
    return np.array([vectors[digest] for digest in digests]).T


def encode_texts(repo: str, texts: Sequence[str]) -> np.ndarray:
    """Returns a vector for each text, whose length is the scale of SigLIP's logits."""
    tower = read_text_tower(repo)
    tokens = tokenize(repo, texts)
    run = jax.jit(tower.network.apply, compiler_options=compiler.options(jax.default_backend(), training=False))
    weights = jax.device_put(tower.weights)
    vectors = []
    with full_precision(jnp.float32):
        for start in range(0, len(tokens), _BATCH_SIZE):
            batch = np.resize(tokens[start : start + _BATCH_SIZE], (_BATCH_SIZE, TEXT_TOKENS))  # one compilation
            vectors.append(run(weights, tower.embeddings[batch]))
    return tower.logit_scale * to_unit_length(np.concatenate(vectors)[: len(texts)])


def tokenize(repo: str, texts: Sequence[str]) -> np.ndarray:
    """Tokenizes as in SigLIP's training: lower case, no punctuation, and cut or padded with the end token."""
    import sentencepiece

    file = find_file(repo, "spiece.model")
    try:
        tokenizer = sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes())
    except RuntimeError as error:
        raise UserError(f"{file} is damaged ({error}). Download it again.") from error
    tokens = np.full((len(texts), TEXT_TOKENS), tokenizer.eos_id())
    for row, text in enumerate(texts):
        words = text.encode(errors="ignore").decode().lower().translate(_NO_PUNCTUATION).split()
        pieces = tokenizer.encode(" ".join(words))[: TEXT_TOKENS - 1]
        tokens[row, : len(pieces)] = pieces
    return tokens
