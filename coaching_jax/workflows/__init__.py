"""Plain functions over `train` and run directories."""
