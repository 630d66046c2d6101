"""Joins the other processes of a job that runs on several hosts."""

import os

import jax

from coaching_jax.errors import UserError


def join_job() -> None:
    """Does nothing unless the environment asks for it. This must come before JAX's first use of a device."""
    if not jax.distributed.is_initialized():
        if "COACHING_PROCESS_ID" in os.environ:
            _join_by_address()
        elif os.environ.get("COACHING_DISTRIBUTED") == "1":
            jax.distributed.initialize()  # finds the others through Cloud TPU, GKE, Slurm or Open MPI
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(f"These devices span {jax.process_count()} hosts. Set COACHING_DISTRIBUTED=1 on each.")


def _join_by_address() -> None:
    try:
        address = os.environ["COACHING_COORDINATOR"]
        count, number = int(os.environ["COACHING_NUM_PROCESSES"]), int(os.environ["COACHING_PROCESS_ID"])
    except (KeyError, ValueError) as error:
        raise UserError(
            f"Set COACHING_COORDINATOR=HOST:PORT, COACHING_NUM_PROCESSES and COACHING_PROCESS_ID ({error})."
        ) from error
    # Otherwise JAX would listen on every interface, and probe for a cluster.
    jax.distributed.initialize(
        address, count, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
