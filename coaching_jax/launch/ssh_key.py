"""gcloud looks at its ssh key only at the first copy, when the slice is billing already. This looks first."""

import shlex
import shutil
import subprocess
from pathlib import Path

from coaching_jax.support.errors import UserError

_NO_AGENT = 2  # ssh-add's status


def check_ssh_key() -> None:
    if not (shutil.which("ssh-keygen") and shutil.which("ssh-add")):
        raise UserError("gcloud reaches the workers by ssh, and ssh-keygen or ssh-add is missing. Install OpenSSH.")
    key = Path("~/.ssh/google_compute_engine").expanduser()
    quoted = shlex.quote(str(key))
    public = _run("ssh-keygen", "-l", "-f", f"{key}.pub")
    if public.returncode or not key.exists():
        raise UserError(
            f"gcloud reaches the workers with the key {key} and its .pub file, and one is missing. "
            f"Make them: ssh-keygen -f {quoted} && ssh-add {quoted}"
        )
    agent = _run("ssh-add", "-l")
    fingerprint = public.stdout.split()[1]
    if fingerprint in agent.stdout:
        return
    if agent.returncode == 0:  # gcloud refuses an agent that holds other keys alone
        raise UserError(f"gcloud needs its key in the ssh agent. Add it: ssh-add {quoted}")
    if _run("ssh-keygen", "-y", "-P", "", "-f", str(key)).returncode:
        start_agent = 'eval "$(ssh-agent)" && ' if agent.returncode == _NO_AGENT else ""
        raise UserError(f"ssh cannot read {key} without asking for its passphrase. Run: {start_agent}ssh-add {quoted}")


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
