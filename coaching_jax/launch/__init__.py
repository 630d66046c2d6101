"""Cloud TPU: plans as data, a thin runner, and a check with the TPU compiler before anyone pays."""
