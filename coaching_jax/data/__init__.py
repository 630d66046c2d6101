"""Data sets: reading them, splitting them, and serving batches as a pure function of the seed and the step."""
