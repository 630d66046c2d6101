"""Running the `coaching` command, and looking at what it leaves."""

import contextlib
import dataclasses
import io
import json
import os
import shlex
import subprocess
import sys
import time

from coaching_jax.cli.main import main

QUICK = ("--config=digits", "--config.steps=60", "--config.checkpoint_every=20", "--config.eval_every=20")


@dataclasses.dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def assert_refused(self, *words):
        assert self.status == 2, self.stderr
        assert self.stdout == ""
        assert self.stderr.count("error: ") == 1 and "Traceback" not in self.stderr
        for word in words:
            assert str(word) in self.stderr


def run_here(*words):
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        status = main([str(word) for word in words])
    return Result(status, stdout.getvalue(), stderr.getvalue())


def start(*words, **environment):
    command = [sys.executable, "-m", "coaching_jax", *map(str, words)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=os.environ | environment)


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.kill()
    return Result(process.returncode, stdout, stderr)


def run_apart(*words, **environment):
    return finish(start(*words, **environment))


def run_all_apart(commands, **environment):
    """Runs them in one other process, where they share their compilations. Returns its log."""
    words = json.dumps([[str(word) for word in command] for command in commands])
    program = f"import sys; from coaching_jax.cli.main import main; sys.exit(max(map(main, {words})))"
    ended = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stderr


def wait_for(condition, *processes):
    deadline = time.monotonic() + 400
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def overrides(**values):
    """`data__path=x` is `--config.data.path=x`."""
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in values.items()]


def rows(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def saved_steps(workdir):
    return sorted(int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdecimal())


def stored(workdir):
    """The newest checkpoint, as arrays by name."""
    from etils import epath
    from flax.traverse_util import flatten_dict

    from coaching_jax.training.checkpoints import read_newest

    return flatten_dict(read_newest(epath.Path(workdir) / "checkpoints").tree, sep="/")


def assert_same_bits(first, second):
    first, second = stored(first), stored(second)
    assert first.keys() == second.keys()
    assert [name for name in first if first[name].tobytes() != second[name].tobytes()] == []


def run_printed(result):
    """Runs the command that ends an error message, as a shell would split it."""
    program, *words = shlex.split(result.stderr.splitlines()[-1])
    assert program == "coaching", result.stderr
    return run_here(*words)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
