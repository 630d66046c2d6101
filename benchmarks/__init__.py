"""The benchmarks. README.md lists them. Run each from the root of the repository, with `python -m`."""
