"""`coaching launch` through the real gcloud, ssh and sshd. Nothing is left, or the last line says so."""

import datetime
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from coaching_jax.launch import supervisor
from tests.running import finish, overrides, run_here, start, wait_for
from tests.systems.bucket import free_port, listens, serving
from tests.systems.tpu_api import NO_ADDRESSES, NO_CAPACITY, NO_QUOTA, WORKERS, WORKERS_TOKEN, TpuApi
from tests.workers import PLACE, TRAIN, saved_logs, write_stubs

# One sshd plays every worker: the address that was dialled picks the home.
ENTER = """#!/bin/sh
cd "{root}/slice/$(echo "$SSH_CONNECTION" | cut -d ' ' -f 3)" || exit 255
. "{root}/environment"
HOME=$PWD PATH="{root}/bin:$PATH" STAND_IN_CLOUD="{root}" exec bash -c "$SSH_ORIGINAL_COMMAND"
"""
_WITH_SHORT_GRACE = """
import sys
from coaching_jax.cli.main import main
from coaching_jax.launch import plan, supervisor
plan.GRACE_SECONDS, supervisor.POLL_SECONDS = 10, 0.05
sys.exit(main())
"""
_PRINT_FILES = "import gcsfs, sys; print(*gcsfs.GCSFileSystem().cat(sys.argv[1]).values(), sep='\\n')"


def give_workers(root, variables):
    with (root / "environment").open("a") as file:
        file.writelines(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def make_key(file, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", file], check=True)


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home/.ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return tmp_path / "home"


@pytest.fixture
def sshd(tmp_path):
    write_stubs(tmp_path)
    (tmp_path / "enter").write_text(ENTER.format(root=tmp_path))
    (tmp_path / "enter").chmod(0o755)
    make_key(tmp_path / "host_key")
    Path("/run/sshd").mkdir(exist_ok=True)
    config = [f"ListenAddress {address}" for address in WORKERS]
    config += [f"HostKey {tmp_path}/host_key", f"AuthorizedKeysFile {tmp_path}/authorized_keys", "StrictModes no"]
    config += [f"ForceCommand {tmp_path}/enter", "Subsystem sftp /usr/lib/openssh/sftp-server", "PidFile none"]
    (tmp_path / "sshd_config").write_text("\n".join(config))
    with subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", tmp_path / "sshd_config"]) as server:
        wait_for(lambda: all(listens(address, 22) for address in WORKERS), server)
        yield
        server.terminate()


@pytest.fixture
def api(tmp_path, home, sshd, monkeypatch):
    make_key(home / ".ssh/google_compute_engine")
    with TpuApi(tmp_path) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        settings = {
            **{"CONFIG": str(home / "gcloud"), "CORE_CHECK_GCE_METADATA": "false", "AUTH_ACCESS_TOKEN": "made-up"},
            **{"CORE_DISABLE_USAGE_REPORTING": "true", "COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true"},
            **{"API_ENDPOINT_OVERRIDES_TPU": url, "API_ENDPOINT_OVERRIDES_COMPUTE": f"{url}compute/v1/"},
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"CLOUDSDK_{name}", value)
        inherited = ("CLOUDSDK_", "JAX_", "XLA_", "NO_GCE_CHECK", "TPU_SKIP", "PATH")
        give_workers(tmp_path, {name: value for name, value in os.environ.items() if name.startswith(inherited)})
        give_workers(tmp_path, {"CLOUDSDK_AUTH_ACCESS_TOKEN": WORKERS_TOKEN})
        monkeypatch.setenv("USER", "root")
        monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.05)
        yield server
        server.shutdown()
        server.clear()
    assert server.faults == []


def up(*flags):
    return run_here("launch", "up", *PLACE, *flags, "--", *TRAIN)


def start_in_session(*words):
    """Starts Python as a shell starts a job, so that a signal reaches its gcloud and ssh too."""
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, *words], stdout=pipe, stderr=pipe, text=True, start_new_session=True)


def start_supervisor(*flags):
    return start_in_session("-c", _WITH_SHORT_GRACE, "launch", "up", *PLACE, "--supervise", *flags, "--", *TRAIN)


def kill(process):
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)


def runs(api):
    return [json.loads(line) for line in (api.root / "runs").read_text().splitlines()]


def assert_told_of_cost(result):
    """Returns the command that the last line gives."""
    last = result.stderr.splitlines()[-1]
    assert "costs money" in last, result.stderr
    return shlex.split(last.partition("until you run: ")[2])[1:]


def test_create_start_status_and_delete(api):
    api.fates = ["stay"]
    result = up("--spot", "--internal-ips", "--network=net", "--subnetwork=sub", "--service-account=me@mine.test")
    assert result.status == 0, result.stderr
    (request,) = api.created
    node = request["tpu"]["nodeSpec"][0]["node"]
    assert node["networkConfig"] == {"network": "net", "subnetwork": "sub", "enableExternalIps": False}
    assert (node["serviceAccount"]["email"], node["acceleratorType"]) == ("me@mine.test", "v5litepod-16")
    assert "spot" in request
    wait_for(lambda: len(list(api.root.glob("slice/*/pid"))) == 2)
    assert runs(api) == [["1", *TRAIN]] * 2 and not list(api.root.rglob("pwned"))

    status = run_here("launch", "status", *PLACE, "--internal-ips").json()
    assert (status["state"], status["workers"]) == ("ACTIVE", ["running"] * 2)
    assert (status["step"], status["steps_per_second"], status["time_left"]) == (1, 0.01, "0:01:40")

    follower = start_in_session("-m", "coaching_jax", "launch", "logs", *PLACE, "--internal-ips", "--follow")
    try:
        assert {follower.stdout.readline() for _ in WORKERS} == {f"{name}: Step 1 of 2\n" for name in WORKERS}
        with (api.root / "slice" / WORKERS[1] / "coaching/log").open("a") as log:
            log.write("Step 2 of 2\n")
        assert follower.stdout.readline() == f"{WORKERS[1]}: Step 2 of 2\n"
    finally:
        os.killpg(follower.pid, signal.SIGINT)
    assert finish(follower).status == 130

    assert run_here(*assert_told_of_cost(result)).status == 0
    assert api.resource is None
    assert [log.splitlines()[-1] for log in saved_logs(api.root)] == ["Stopped and saved"] * 2


@pytest.mark.parametrize(("fate", "starts"), [("real", 1), ("real hang", 2)])
def test_a_users_own_network_trains_on_the_workers(fate, starts, api, tmp_path, monkeypatch):
    """Two real processes train together. In a hang, the second stops taking steps, and the first waits for it."""
    api.fates = [fate]
    monkeypatch.setattr(supervisor, "HANG_SECONDS", 20)
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 3)
    (tmp_path / "code/nets").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[2] / "examples/network.py", tmp_path / "code/nets/small.py")
    monkeypatch.setenv("COACHING_COORDINATOR", f"127.0.0.1:{free_port()}")
    flags = [
        "--supervise",
        f"--code={tmp_path / 'code'}",
        "--env=COACHING_COORDINATOR",
        "--env=COACHING_NUM_PROCESSES=2",
    ]
    keys = overrides(
        steps=60, batch_size=32, steps_per_call=1, checkpoint_every=20, student__arch="nets.small:SmallNet"
    )
    with serving("127.0.0.1") as bucket:
        give_workers(tmp_path, bucket.environment)
        result = run_here(
            "launch",
            "up",
            *PLACE,
            *flags,
            "--",
            "train",
            "--config=digits:supervised",
            *keys,
            "--workdir=gs://bucket/run",
        )
        assert result.status == 0, result.stderr
        command = [sys.executable, "-c", _PRINT_FILES, "bucket/run/logs/*"]
        logs = subprocess.check_output(command, env=os.environ | bucket.environment, text=True).splitlines()
    assert len(logs) == 2 and "Devices: 2 x cpu" in logs[0] and "Step 60 of 60" in logs[0]
    assert ("Resuming from step 20" in logs[0]) == (starts == 2)
    assert result.stderr.count("taken no step") == starts - 1 and len(runs(api)) == 2 * starts
    assert api.log == ["create", "delete"]


def test_an_expired_login_stops_the_supervisor_and_a_new_one_takes_over(api, home, monkeypatch):
    api.fates = ["stay"]
    login = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
    (home / "login.json").write_text(json.dumps(login))
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
    monkeypatch.setenv("CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE", str(home / "login.json"))
    monkeypatch.setenv("CLOUDSDK_AUTH_TOKEN_HOST", f"http://127.0.0.1:{api.server_port}/token")
    process = start_supervisor("--reserved", "--env=TOKEN=s3cret-token", "--env=MODE=1")
    wait_for(lambda: len(list(api.root.glob("slice/*/pid"))) == 2, process)
    api.login_has_expired = True
    result = finish(process)
    result.assert_refused("login has expired", "gcloud auth login")
    assert "Trying again" not in result.stderr and assert_told_of_cost(result)

    api.login_has_expired = False
    assert "left alone" in up().stderr and len(runs(api)) == 2
    assert api.created[0]["reservationName"] == "projects/mine/locations/us-west4-a/reservations/-"
    assert [file.read_text() for file in api.root.glob("slice/*/coaching/environment_mode")] == ["600\n"] * 2
    # gcloud's own logs are among these files. `seen` is where the command notes what it got.
    assert {file.name for file in api.root.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()} == {"seen"}


def test_max_hours_holds_after_the_supervisor_is_killed(api):
    api.fates = ["stay"]
    process = start_supervisor("--max-hours=0.025")
    wait_for(lambda: len(list(api.root.glob("slice/*/pid"))) == 2, process)
    kill(process)
    deadline = datetime.datetime.fromisoformat(api.created[0]["queueingPolicy"]["validUntilTime"]).timestamp()
    wait_for(lambda: len(api.log) == 2)
    assert api.log == ["create", "delete by a worker"] and time.time() > deadline
    assert saved_logs(api.root) == ["Step 1 of 2\nStopped and saved\n"] * 2


def test_max_hours_holds_for_a_slice_that_comes_after_the_supervisor_is_killed(api):
    api.fates = ["queue"]
    process = start_supervisor("--max-hours=0.01")
    wait_for(lambda: api.resource, process)
    kill(process)
    with api.lock:
        api.boot()
    wait_for(lambda: len(api.log) == 2)
    assert api.log == ["create", "delete by a worker"]


def test_max_hours_is_refused_if_the_workers_may_not_delete(api, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_FAILED_STARTS", 1)
    api.refuses_workers = True
    up("--max-hours=1").assert_refused("answered 403", "roles/tpu.admin")
    assert api.log == ["create", "delete"] and not (api.root / "runs").exists()


def test_a_preemption_and_the_shortage_after_it_do_not_end_the_run(api):
    api.fates = ["preempt", "no capacity", "no quota", ""]
    result = up("--spot", "--supervise")
    assert result.status == 0 and "taken away" in result.stderr, result.stderr
    assert NO_CAPACITY in result.stderr and "TPUV5sPreemptibleLitepod" in result.stderr
    assert api.log == ["create", "delete"] * 3 and len(runs(api)) == 4


@pytest.mark.parametrize(
    ("fate", "flags", "words"),
    [
        ("no quota", ["--supervise"], NO_QUOTA[-30:]),
        ("no addresses", ["--supervise"], NO_ADDRESSES),
        ("no capacity", [], NO_CAPACITY),
        ("no capacity", ["--supervise", "--max-wait=0.004"], "No slice came within"),
        ("queue", ["--max-wait=0.001"], "No slice came within"),
        ("bad install", ["--supervise"], "No matching distribution found for uv"),
        ("2", ["--supervise"], "with the status 2"),
    ],
)
def test_what_cannot_work_ends_with_its_cause_and_leaves_nothing(fate, flags, words, api, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_FAILED_STARTS", 2)
    api.fates = [fate] * 100
    result = up(*flags)
    result.assert_refused(words)
    assert api.resource is None and "costs money" not in result.stderr.splitlines()[-1]
    assert len(api.fates) == 99 or "--max-wait=0.004" in flags


def test_a_slice_that_cannot_be_deleted_is_the_last_line(api, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_FAILED_DELETIONS", 2)
    api.refuses_to_delete = True
    for result in (up("--supervise"), run_here("launch", "down", *PLACE)):
        result.assert_refused("tpu.nodes.delete")
        assert assert_told_of_cost(result)[:2] == ["launch", "down"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_supervisor_that_is_stopped_says_what_it_leaves(number, api):
    api.fates = ["queue"]
    process = start("launch", "up", *PLACE, "--supervise", "--", *TRAIN)
    wait_for(lambda: api.resource, process)
    process.send_signal(number)
    assert run_here(*assert_told_of_cost(finish(process))).status == 0
    assert api.resource is None


def test_gcloud_tunnels_through_iap_when_asked(api):
    """No tunnel can be made here. gcloud's own dry run shows the ssh command that it would run."""
    api.fates = ["stay"]
    assert up("--internal-ips").status == 0
    command = run_here("launch", "logs", *PLACE, "--internal-ips", "--tunnel-through-iap", "--dry-run").stdout
    ssh = subprocess.run([*shlex.split(command), "--dry-run"], capture_output=True, text=True, check=True).stdout
    assert ssh.count("start-iap-tunnel") == 2


def test_the_ssh_key_is_checked_before_anything_is_requested(api, home, monkeypatch):
    key, socket_file = home / ".ssh/google_compute_engine", home / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket_file], stdout=subprocess.DEVNULL) as agent:
        wait_for(socket_file.exists, agent)
        make_key(home / "other")
        subprocess.run(["ssh-add", "-q", home / "other"], env=os.environ | {"SSH_AUTH_SOCK": str(socket_file)})
        with monkeypatch.context() as patch:
            patch.setenv("SSH_AUTH_SOCK", str(socket_file))
            with_other_keys = up()
        agent.terminate()
    with_other_keys.assert_refused(f"ssh-add {key}")
    key.unlink()
    up().assert_refused(f"ssh-keygen -f {key}")
    make_key(key, passphrase="a passphrase")
    up().assert_refused("passphrase", "ssh-agent")
    assert api.log == []
