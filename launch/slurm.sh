#!/usr/bin/env bash
# Runs a command on a GPU cluster, with one process for each GPU. The workdir must be on a shared file system.
#   sbatch --nodes=2 launch/slurm.sh train --config=imagenet10 --config.data.path=DIR --workdir=DIR
#SBATCH --job-name=coaching
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
# SIGTERM makes every process save. After the time limit, submit the same command again.
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export COACHING_DISTRIBUTED=1
# In Slurm 22.05 and 23.02, srun does not inherit the count of CPUs.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" coaching "$@"
