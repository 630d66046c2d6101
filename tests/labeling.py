"""Runs `coaching label`, and talks to it as its page does."""

import contextlib
import csv
import errno
import http.client
import itertools
import json
import random
import threading
import urllib.parse
import uuid

import numpy as np
import pytest

from coaching_jax.apps.label import label_store
from coaching_jax.apps.label.arguments import LabelArguments
from coaching_jax.apps.label.routes import make_app
from coaching_jax.apps.label.serving import open_session
from coaching_jax.apps.label.worker_process import ModelState
from tests.running import start


class Server:
    def __init__(self, process):
        self.process = process
        self.address = process.stdout.readline().strip()
        assert self.address.startswith("http://127.0.0.1:"), process.communicate()[1]
        parts = urllib.parse.urlsplit(self.address)
        self.port, self.token = parts.port, parts.query.removeprefix("token=")

    def request(self, path, body=None, **headers):
        """The status, the content and the headers. The token is in a cookie, unless `headers` says otherwise."""
        headers = {"Cookie": f"coaching_{self.port}={self.token}", "Content-Type": "application/json"} | headers
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(
                "GET" if body is None else "POST", path, (body is not None and json.dumps(body)) or None, headers
            )
            response = connection.getresponse()
            return response.status, response.read(), response.headers

    def post(self, name, body):
        status, content, _ = self.request(f"/api/{name}", body)
        assert status == 200, content
        return json.loads(content)


class LocalServer:
    """A session in this process, with no worker. A test sends it the worker's messages itself."""

    TOKEN = "token"

    def __init__(self, folder, file, classes=None, port=8000, **arguments):
        defaults = {"quality": None, "workdir": None, "overrides": {}, "trust_code": False}
        self.arguments = LabelArguments(folder=str(folder), labels=str(file), classes=classes, **defaults | arguments)
        self.session = open_session(self.arguments)
        self.app = make_app(self.session, self.TOKEN, port, on_final_answer=lambda: None)
        self.names = list(self.session.folder.names)
        self._origin = f"http://127.0.0.1:{port}"

    def post(self, name, body):
        response = self.app.test_client().post(f"{self._origin}/api/{name}?token={self.TOKEN}", json=body)
        assert response.status_code == 200, response.text
        return response.json

    def predict_by_folder(self, **more):
        """Stands in for a model that takes each image for the name of its folder."""
        classes, predictions = np.unique([name.split("/")[0] for name in self.names], return_inverse=True)
        found = {"classes": tuple(classes.tolist()), "predictions": predictions, "num_encoded": len(predictions)}
        self.session.receive(ModelState(confidences=np.full(len(predictions), 0.9), **found, **more))


class Tab:
    """Makes requests as one tab does. It has seen nothing newer than its last answer."""

    def __init__(self, server):
        self.server = server
        self.name = uuid.uuid4().hex
        self.ask("state")

    def ask(self, action, **body):
        answer = self.server.post(action, {"tab": self.name} | body)
        self.state = answer["state"]
        return answer

    def change(self, kind, **body):
        """Returns the refusal, if there is one."""
        self.last_request = {"id": uuid.uuid4().hex, "kind": kind, "saw": self.state["revision"]} | body
        return self.ask("change", **self.last_request).get("refusal")

    def label(self, image, label, view="label"):
        return self.change("label", images=[image], label=label, view=view)

    def undo(self):
        return self.change("undo", saw=self.state["undo"] and self.state["undo"]["revision"])

    def grid(self, name, of_class=""):
        return self.ask("view", name=name, offset=0, **{"class": of_class})

    def keys(self):
        return {each["name"]: each["key"] for each in self.ask("state")["state"]["classes"]}


@contextlib.contextmanager
def labeling(folder, file, *words):
    process = start("label", folder, f"--labels={file}", "--no-browser", *words)
    try:
        yield Server(process)
    finally:
        process.kill()
        process.communicate()


@contextlib.contextmanager
def full_disk():
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(label_store, "write_whole", no_space)
        yield


def saved(file, delimiter=","):
    with file.open(encoding="utf-8-sig", newline="") as opened:
        return list(csv.DictReader(opened, delimiter=delimiter))


def labels_in(file, delimiter=","):
    """Maps each path, without its first folder, to its label or else its status."""
    return {row["path"].partition("/")[2]: row["label"] or row["status"] for row in saved(file, delimiter)}


def kill_while_labeling(photos, file, kills, *words):
    """Each time, the file must hold the last label that the server confirmed for an image, or the one in flight."""
    chance, names = random.Random(0), sorted(path.relative_to(file.parent).as_posix() for path in photos.glob("*/*"))
    confirmed, count = {}, itertools.count()
    classes = [f"class {number}" for number in range(97)]
    for _ in range(kills):
        with labeling(photos, file, f"--classes={','.join(classes)}", *words) as server:
            tab = Tab(server)
            threading.Timer(chance.uniform(0, 0.15), server.process.kill).start()
            with contextlib.suppress(OSError, http.client.HTTPException):
                while True:
                    image, label = chance.randrange(len(names)), classes[next(count) % len(classes)]
                    assert not tab.label(image, label)
                    confirmed[names[image]] = label
        on_disk = {row["path"]: row["label"] for row in saved(file)}
        assert on_disk in (confirmed, confirmed | {names[image]: label})
        confirmed = on_disk
    return next(count)
