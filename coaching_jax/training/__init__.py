"""The one training loop, and what it needs: devices, evaluation, checkpoints and logs."""
