"""The `coaching` command."""
