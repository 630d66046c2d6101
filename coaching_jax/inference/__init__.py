"""A trained model: what it holds, its file, and the way from pixels to its outputs."""
