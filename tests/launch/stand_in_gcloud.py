"""Plays gcloud and a slice of two workers. What gcloud would run over ssh runs here, in a folder for each worker.

CLOUD/script.json lists what happens to each request in turn: "preempt" once its command runs, "no key",
"no capacity", "login expires" once its command runs, or another of the fates in tests/workers.py.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["STAND_IN_CLOUD"])
SLICE = CLOUD / "slice"
action, *words = sys.argv[4:]
with (CLOUD / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
workers = sorted(SLICE.glob("worker*"))

has_expired = workers and (workers[0] / "fate").read_text() == "login expires" and (workers[-1] / "pid").exists()
if has_expired and not (CLOUD / "logged_in_again").exists():
    sys.exit(
        "ERROR: (gcloud.compute.tpus.queued-resources.describe) There was a problem refreshing your current auth "
        "tokens: Reauthentication failed. cannot prompt during non-interactive execution."
    )
elif action == "create":
    fate, *later = [*json.loads((CLOUD / "script.json").read_text()), ""]
    (CLOUD / "script.json").write_text(json.dumps(later))
    for number in range(2):
        (SLICE / f"worker{number}").mkdir(parents=True)
        (SLICE / f"worker{number}/fate").write_text(fate)
    deadlines = re.findall(r"--metadata=(coaching-deadline)=(\d+)", " ".join(words))
    (SLICE / "metadata").write_text(json.dumps(dict(deadlines)))
    (SLICE / "states").write_text(
        "WAITING_FOR_RESOURCES PROVISIONING " + ("SUSPENDING FAILED" if fate == "no capacity" else "ACTIVE")
    )
elif not SLICE.exists():
    sys.exit("ERROR: (gcloud.compute.tpus.queued-resources.describe) NOT_FOUND: Resource was not found")
elif action == "describe":
    state, *later = (SLICE / "states").read_text().split()
    (SLICE / "states").write_text(" ".join(later or [state]))
    (SLICE / "state").write_text(state)
    failure = {"failedData": {"error": {"code": 8, "message": "There is no more capacity in the zone"}}}
    tpu = {"nodeSpec": [{"node": {"metadata": json.loads((SLICE / "metadata").read_text())}}]}
    print(json.dumps({"tpu": tpu, "state": {"state": state, **(failure if state == "FAILED" else {})}}))
elif action == "delete":
    if (SLICE / "state").read_text() in ("PROVISIONING", "SUSPENDING"):
        sys.exit("ERROR: (gcloud.compute.tpus.queued-resources.delete) FAILED_PRECONDITION")
    for pid in " ".join(file.read_text() for file in SLICE.glob("worker*/pid")).split():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(os.getpgid(int(pid)), signal.SIGKILL)
    SLICE.rename(CLOUD / f"deleted_{os.getpid()}")
elif any("curl" in word for word in words):  # tests/systems has the API that a worker would call
    pass
elif action == "scp" and (workers[0] / "fate").read_text() == "no key":
    print("WARNING: Could not prepare all 1 nodes, attempting to scp into the rest.", file=sys.stderr)
elif action == "scp":
    for worker in workers:
        for file in words[: next(i for i, word in enumerate(words) if word.endswith(":"))]:
            shutil.copy(file, worker)
elif (workers[0] / "fate").read_text() == "preempt" and all((worker / "pid").exists() for worker in workers):
    if (SLICE / "states").read_text() == "ACTIVE":  # it stops answering before its state says why
        (SLICE / "states").write_text("ACTIVE SUSPENDING SUSPENDED")
    sys.exit("ssh: connect to host port 22: Connection timed out")
else:
    script = next(word for word in words if word.startswith("--command=")).partition("=")[2]
    for worker in workers:
        for _ in range(2 if "setsid" in script else 1):  # as after a connection error
            subprocess.run(["bash", "-c", script], cwd=worker, check=True)
