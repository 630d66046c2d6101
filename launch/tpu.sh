#!/usr/bin/env bash
# Runs a command on a spot slice to its end, through preemptions, and then deletes the slice.
#   TPU=v5e-64 ZONE=us-west4-a PROJECT=mine launch/tpu.sh train --config=imagenet10 ... --workdir=gs://BUCKET/run
set -euo pipefail
exec coaching launch up --tpu="${TPU:?}" --zone="${ZONE:?}" --project="${PROJECT:?}" --name="${NAME:-coaching}" \
  --spot --supervise -- "$@"
