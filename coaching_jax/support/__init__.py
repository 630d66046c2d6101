"""Plumbing that knows nothing about images or training."""
