"""Which files `--code` sends."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from coaching_jax.launch import user_code
from coaching_jax.launch.user_code import UserCode
from coaching_jax.support.errors import UserError
from tests.running import run_here
from tests.workers import PLACE, TRAIN

NETWORK = (Path(__file__).parents[2] / "examples/network.py").read_text()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def sent(folder, tmp_path):
    UserCode.at(str(folder)).pack(tmp_path / "sent.tar.gz")
    with tarfile.open(tmp_path / "sent.tar.gz") as tar:
        assert all(member.isfile() for member in tar)
        return {member.name: tar.extractfile(member).read().decode() for member in tar}


@pytest.mark.parametrize("is_repository", [True, False])
def test_ignored_hidden_and_secret_files_stay_here(is_repository, tmp_path):
    kept = {"net.py": "1", "nets/é [1].py": "2", "tokenizer.json": "3", "secrets.py": "4"}
    left_out = {".gitignore": "runs/\n*.log", "runs/a.py": "", "nets/a.log": "", ".env": "", ".aws/config": ""}
    left_out |= {"prod.env": "", "hf_token.txt": "", "credentials.json": "", "__pycache__/net.pyc": ""}
    left_out["mine-1f2e.json"] = '{"private_key": "-----BEGIN ' + 'PRIVATE KEY-----"}'
    folder = write(tmp_path / "code", kept | left_out)
    if is_repository:
        git(folder, "init")
        git(write(folder, {"deleted.py": ""}), "add", "net.py", ".env", "deleted.py")
        (folder / "deleted.py").unlink()
    assert sent(folder, tmp_path) == kept
    assert (folder / ".git").exists() == is_repository


def test_the_rules_of_an_outer_and_of_an_inner_repository_count(tmp_path):
    files = {".gitignore": "*.log\nout/", "code/a.py": "", "code/a.log": "", "other.py": "", "out/a.py": ""}
    root = write(tmp_path / "root", files | {"code/in/.gitignore": "c.py", "code/in/b.py": "", "code/in/c.py": ""})
    git(root, "init")
    git(root / "code/in", "init")
    assert sent(root / "code", tmp_path).keys() == {"a.py", "in/b.py"}
    with pytest.raises(UserError, match="no file to send"):
        UserCode.at(str(root / "out"))


def test_a_link_is_followed_only_to_a_file_that_is_sent(tmp_path):
    outside = write(tmp_path / "outside", {"b.py": "outside"})
    folder = write(tmp_path / "code", {"a.py": "inside", ".env": "secret", "moved/b.py": ""})
    git(folder, "init")
    git(folder, "add", "moved")
    (folder / "moved").rename(tmp_path / "gone")
    links = {"moved": outside, "b.py": outside / "b.py", "env.txt": ".env", "loop": "loop", "same.py": "a.py"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert sent(folder, tmp_path) == {"a.py": "inside", "same.py": "inside"}


def test_a_folder_over_the_limit_is_refused_with_its_largest_files(tmp_path):
    with (write(tmp_path, {"a.py": ""}) / "images.npz").open("wb") as file:
        file.truncate(user_code.MAX_MEGABYTES * 10**6 + 1)
    with pytest.raises(UserError, match=r"limit is 100 MB\. The largest files are images\.npz"):
        UserCode.at(str(tmp_path))


def test_a_module_that_would_not_reach_the_workers_is_refused(tmp_path, monkeypatch):
    files = {"sent_net.py": NETWORK, "ignored_net.py": NETWORK, ".gitignore": "ignored_*", "a.key": ""}
    code = f"--code={write(tmp_path / 'code', files)}"

    def launch(action, module, *flags):
        arch = f"--config.student.arch={module}:SmallNet"
        return run_here(
            "launch", action, *PLACE, "--dry-run", *flags, "--", *TRAIN, arch, "--config.student.dropblock=0"
        )

    launch("check", "sent_net").assert_refused("could not be imported")
    assert launch("check", "sent_net", code).status == 0
    result = launch("up", "sent_net", code)
    assert result.status == 0 and "send:\n  sent_net.py\nThe" in result.stderr and "secret: a.key" in result.stderr
    launch("up", "ignored_net", code).assert_refused("could not import ignored_net")
    monkeypatch.chdir(tmp_path / "code")
    launch("up", "sent_net").assert_refused("could not import sent_net", "--code")


@pytest.mark.parametrize("command", [["train", "--config.steps=90"], ["rounds", "--rounds=2"]])
def test_a_parents_modules_must_be_trusted_and_reach_the_workers(command, copied, tmp_path, monkeypatch):
    record = json.loads((copied / "config.json").read_text())
    record["student"]["arch"] = "parents_net:SmallNet"
    (copied / "config.json").write_text(json.dumps(record | {"batch_size": 32, "unlabeled_batch_size": 32}))
    folder = write(tmp_path / "code", {"parents_net.py": NETWORK})
    workdir = f"--workdir={tmp_path / 'fork'}"

    def launch(flags, *words):
        return run_here(
            "launch", "up", *PLACE, "--dry-run", *flags, "--", *command, f"--from={copied}", workdir, *words
        )

    launch([f"--code={folder}"]).assert_refused("--trust-code")
    assert launch([f"--code={folder}"], "--trust-code").status == 0
    monkeypatch.chdir(folder)
    launch([], "--trust-code").assert_refused("could not import parents_net")


@pytest.mark.parametrize(
    ("module", "flags", "status"), [("optax", [], 0), ("pytest", [], 2), ("_pytest", ["--pip=pytest>8"], 0)]
)
def test_a_module_may_come_with_a_package(module, flags, status):
    words = [*TRAIN, f"--config.data.name={module}:source"]
    assert run_here("launch", "up", *PLACE, "--dry-run", *flags, "--", *words).status == status
