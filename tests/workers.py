"""A slice and a command to launch, and what its workers run in place of uv and of the program."""

import sys

PLACE = ("--tpu=v5e-16", "--zone=us-west4-a", "--project=mine")
NASTY = """it's "a" $(touch pwned) `touch pwned`; & \\ é"""
# The workers write their logs there, so it is no bucket. From their homes, it leads to the test's own folder.
WORKDIR = f"--workdir=../../{NASTY}"
TRAIN = ("train", "--config=imagenet10", "--config.data.path=gs://b/data", WORKDIR)

_HOSTNAME = '#!/bin/sh\nbasename "$PWD"\n'
_PYTHON3 = """#!/bin/sh
grep -q "bad install" ../fate && { echo "No matching distribution found for uv" >&2; exit 1; }
mkdir -p tools/bin venv/bin && ls ../*.whl > /dev/null || exit 1
stat -c %a ../coaching-environment.json > environment_mode
printf '#!/bin/sh\\nprintf "%%s\\\\n" "$@" > uv_arguments\\n' > tools/bin/uv
cp "$STAND_IN_CLOUD/program" venv/bin/python
chmod +x tools/bin/uv venv/bin/python
"""
# launch/worker.py is the real one. The command that it starts is real only if its fate says so.
_PROGRAM = f"""#!{sys.executable}
import itertools, json, os, pathlib, runpy, signal, sys, time
if sys.argv[2] == "coaching_jax.launch.worker":
    from coaching_jax.launch import plan
    plan.STOP_SECONDS = 1
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")

with open(os.environ["STAND_IN_CLOUD"] + "/runs", "a") as runs:
    print(json.dumps([os.environ["COACHING_DISTRIBUTED"], *sys.argv[3:]]), file=runs)
fate = pathlib.Path("fate").read_text()
is_restart = pathlib.Path("pid").exists()
is_first_worker = pathlib.Path.cwd() == min(pathlib.Path.cwd().parent.glob("*/fate")).parent

def note_process():
    pathlib.Path("new").write_text(f"{{os.getppid()}} {{os.getpid()}}")
    pathlib.Path("new").rename("pid")

if fate.startswith("real"):
    note_process()
    os.environ["COACHING_PROCESS_ID"] = "0" if is_first_worker else "1"
    from coaching_jax.cli.main import main
    from coaching_jax.training.trainer import Trainer
    if fate == "real hang" and not is_first_worker and not is_restart:
        calls, take = itertools.count(), Trainer.take
        Trainer.take = lambda *arguments: take(*arguments) if next(calls) < 35 else time.sleep(600)
    sys.exit(main(sys.argv[3:]))

print("Step 1 of 2", flush=True)
if "TOKEN" in os.environ:
    pathlib.Path("seen").write_text(json.dumps({{name: os.environ[name] for name in ("TOKEN", "MODE", "PYTHONPATH")}}))
    print("Logging in with", os.environ["TOKEN"], flush=True)
progress = dict(step=1, steps=2, steps_per_second=0.01, seconds_left=100)
pathlib.Path(os.environ["COACHING_PROGRESS"]).write_text(json.dumps(progress))
if fate == "hang" and is_restart:
    sys.exit()
if fate == "hang" or (fate == "one compiles" and is_first_worker):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pathlib.Path(os.environ["COACHING_HEARTBEAT"]).touch()
    os.utime(os.environ["COACHING_HEARTBEAT"], (0, time.time() - 3600))
else:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped and saved"))
if fate in ("preempt", "stay", "login expires", "hang", "one compiles"):
    note_process()
    time.sleep(300)
sys.exit(int(fate or 0))
"""


def write_stubs(root):
    """`root`/bin must then come first in the workers' PATH."""
    (root / "bin").mkdir()
    for name, text in {"bin/python3": _PYTHON3, "bin/hostname": _HOSTNAME, "program": _PROGRAM}.items():
        (root / name).write_text(text)
        (root / name).chmod(0o755)


def saved_logs(root):
    return [log.read_text() for log in sorted((root / NASTY).glob("logs/*.log"))]
