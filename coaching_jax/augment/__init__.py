"""Augmentation, in JAX, inside the compiled step. views.py makes a batch's views; add operations to operations.py."""
