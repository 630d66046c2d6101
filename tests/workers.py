"""A slice and a command to launch, and what its workers run in place of uv and of the program."""

import sys

PLACE = ("--tpu=v5e-16", "--zone=us-west4-a", "--project=mine")
NASTY = """gs://b/it's "a" $(touch pwned) `touch pwned`; & \\ é"""
TRAIN = ("train", "--config=imagenet10", "--config.data.path=gs://b/data", f"--workdir={NASTY}")

PYTHON3 = """#!/bin/sh
grep -q "bad install" ../fate && { echo "No matching distribution found for uv" >&2; exit 1; }
mkdir -p tools/bin venv/bin && ls ../*.whl > /dev/null || exit 1
printf '#!/bin/sh\\n' > tools/bin/uv
cp "$STAND_IN_CLOUD/program" venv/bin/python
chmod +x tools/bin/uv venv/bin/python
"""
PROGRAM = f"""#!{sys.executable}
import json, os, pathlib, sys, time
with open(os.environ["STAND_IN_CLOUD"] + "/runs", "a") as runs:
    print(json.dumps([os.environ["COACHING_DISTRIBUTED"], *sys.argv[3:]]), file=runs)
print("Step 1 of 2", flush=True)
progress = dict(step=1, steps=2, steps_per_second=0.01, seconds_left=100)
pathlib.Path(os.environ["COACHING_PROGRESS"]).write_text(json.dumps(progress))
fate = pathlib.Path("fate").read_text()
if fate in ("preempt", "stay", "login expires"):
    pathlib.Path("new").write_text(str(os.getpid()))
    pathlib.Path("new").rename("pid")
    time.sleep(120)
sys.exit(int(fate or 0))
"""
