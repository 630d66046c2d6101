"""The views of a batch, made in JAX inside the compiled step."""
