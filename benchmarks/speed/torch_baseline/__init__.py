"""The baseline: Coaching with the `cosine` feedback in plain PyTorch, with the same networks and passes as ours."""
