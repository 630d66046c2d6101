"""Cloud TPU's API on loopback. Its routes, and the form of every request and reply, are its discovery document's."""

import contextlib
import http.server
import importlib.resources
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import urllib.parse

DOCUMENT = json.loads(
    (importlib.resources.files("googleapiclient") / "discovery_cache/documents/tpu.v2.json").read_text()
)
WORKERS = ("127.0.0.2", "127.0.0.3")
NO_CAPACITY = 'There is no more capacity in the zone "us-west4-a"; you can try in another zone.'
NO_ADDRESSES = "You have reached IN_USE_ADDRESSES limit. Quota 'IN_USE_ADDRESSES' exceeded. Limit: 8."
NO_QUOTA = "Quota limit 'TPUV5sPreemptibleLitepodPerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0."
WORKERS_TOKEN = "of-the-workers"
_FAILURES = {"no capacity": NO_CAPACITY, "no addresses": NO_ADDRESSES}
_TYPES = {"string": str, "boolean": bool, "integer": int, "array": list, "object": dict}


class Refusal(Exception):
    """Its arguments are the HTTP code, Google's name for it, and the message."""


def methods(resource=DOCUMENT):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from methods(inner)


def check(value, schema):
    schema = DOCUMENT["schemas"].get(schema.get("$ref"), schema)
    assert isinstance(value, _TYPES.get(schema["type"], object)), (value, schema["type"])
    assert value in schema.get("enum", [value]), value
    if schema["type"] == "array":
        for item in value:
            check(item, schema["items"])
    elif schema["type"] == "object":
        for name, item in value.items():
            check(item, schema.get("additionalProperties") or schema["properties"][name])


class TpuApi(http.server.ThreadingHTTPServer):
    """`fates` says what becomes of each request in turn. A state lasts for one `describe`, but for the last."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.lock = root, threading.Lock()
        self.fates, self.log, self.created, self.faults = [], [], [], []
        self.resource, self.states, self.metadata, self.fate = None, [], {}, ""
        self.refuses_to_delete = self.refuses_workers = self.login_has_expired = False
        self.is_from_worker = False  # of the request that is being served
        self._startup_scripts = []

    def boot(self):
        """Makes the slice active. As the guest agent does, each worker runs the startup script of the metadata."""
        self.states = ["ACTIVE"]
        script = self.resource["tpu"]["nodeSpec"][0]["node"].get("metadata", {}).get("startup-script")
        environment = os.environ | {"CLOUDSDK_AUTH_ACCESS_TOKEN": WORKERS_TOKEN}
        for _ in WORKERS if script else ():
            process = subprocess.Popen(["sh", "-c", script], env=environment, start_new_session=True)
            self._startup_scripts.append(process.pid)
            assert process.wait() == 0

    def refresh_login(self):
        """Plays the OAuth server. Its tokens last a second, so that every gcloud command asks for one."""
        if self.login_has_expired:
            return 400, {
                "error": "invalid_grant",
                "error_description": "reauth related error (invalid_rapt)",
                "error_subtype": "invalid_rapt",
            }
        return 200, {"access_token": "made-up", "expires_in": 1}

    def queuedResources_create(self, name, query, body):
        self.fate = self.fates.pop(0) if self.fates else ""
        if self.fate == "no quota":
            raise Refusal(429, "RESOURCE_EXHAUSTED", NO_QUOTA)
        assert self.resource is None
        self.resource = body | {"name": f"{name}/{query['queuedResourceId']}"}
        self.created.append(body)
        self.log.append("create")
        ends = ["SUSPENDING", "SUSPENDING", "FAILED"] if self.fate in _FAILURES else ["ACTIVE"]
        self.states = ["WAITING_FOR_RESOURCES"] if self.fate == "queue" else ["PROVISIONING", "PROVISIONING", *ends]
        for address in WORKERS:
            (self.root / "slice" / address).mkdir(parents=True)
            (self.root / "slice" / address / "fate").write_text(self.fate)
        return self._operation(self.resource)

    def queuedResources_get(self, name, query, body):
        self._check_exists(name)
        if self.states[1:] == ["ACTIVE"]:
            self.boot()
        self.states = self.states[1:] or self.states
        state = {"state": self.states[0]}
        if self.states[0] == "FAILED":
            state["failedData"] = {"error": {"code": 8, "message": _FAILURES[self.fate]}}
        return self.resource | {"state": state}

    def queuedResources_delete(self, name, query, body):
        if self.refuses_to_delete or (self.refuses_workers and self.is_from_worker):
            raise Refusal(403, "PERMISSION_DENIED", "Permission 'tpu.nodes.delete' denied")
        self._check_exists(name)
        if self.states[0] in ("PROVISIONING", "SUSPENDING") or (self.states[0] == "ACTIVE" and "force" not in query):
            raise Refusal(
                400, "FAILED_PRECONDITION", f"DeleteQueuedResource is not supported when state is {self.states[0]}"
            )
        self.clear()
        self.log.append("delete by a worker" if self.is_from_worker else "delete")
        return self._operation({})

    def nodes_get(self, name, query, body):
        if (
            self.fate == "preempt"
            and self.states == ["ACTIVE"]
            and len(list(self.root.glob("slice/*/pid"))) == len(WORKERS)
        ):
            self.states = [
                "ACTIVE",
                "SUSPENDING",
                "SUSPENDING",
                "SUSPENDED",
            ]  # the workers go before the state says why
        node = self.resource["tpu"]["nodeSpec"][0]["node"]
        has_external = node["networkConfig"].get("enableExternalIps")
        endpoints = [
            {"ipAddress": "10.0.0.2", "accessConfig": {"externalIp": address}}
            if has_external
            else {"ipAddress": address}
            for address in WORKERS
        ]
        state = "READY" if self.states == ["ACTIVE"] else "PREEMPTED"
        return node | {
            "name": name,
            "id": "7",
            "apiVersion": "V2",
            "state": state,
            "networkEndpoints": endpoints,
            "metadata": self.metadata,
        }

    def nodes_patch(self, name, query, body):
        """As the guest agent does, this lets in the keys of the metadata."""
        self.metadata = body["metadata"]
        keys = [line.partition(":")[2] for line in self.metadata["ssh-keys"].splitlines()]
        (self.root / "authorized_keys").write_text("\n".join(keys) + "\n")
        return self._operation(self.nodes_get(name, {}, {}))

    def nodes_getGuestAttributes(self, name, query, body):
        return {
            "guestAttributes": [{"queryValue": {"items": [{"key": "hostname", "value": f"w{n}"}]}} for n in range(2)]
        }

    def operations_get(self, name, query, body):
        return self._last_operation

    def clear(self):
        for pid in " ".join(file.read_text() for file in self.root.glob("slice/*/pid")).split():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(os.getpgid(int(pid)), signal.SIGKILL)
        while self._startup_scripts:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._startup_scripts.pop(), signal.SIGKILL)
        shutil.rmtree(self.root / "slice", ignore_errors=True)
        self.resource, self.metadata = None, {}

    def _check_exists(self, name):
        if self.resource is None or self.resource["name"] != name:
            raise Refusal(404, "NOT_FOUND", f"Resource '{name}' was not found")

    def _operation(self, response):
        self._last_operation = {
            "name": "projects/mine/locations/us-west4-a/operations/1",
            "done": True,
            "response": response,
        }
        return self._last_operation


class _Handler(http.server.BaseHTTPRequestHandler):
    def _serve(self):
        url = urllib.parse.urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.path == "/token":
            return self._send(*self.server.refresh_login())
        body = json.loads(sent or "{}")
        try:
            with self.server.lock:
                self.server.is_from_worker = self.headers["Authorization"] == f"Bearer {WORKERS_TOKEN}"
                code, reply = 200, self._answer(url.path[1:], dict(urllib.parse.parse_qsl(url.query)), body)
        except Refusal as refusal:
            code, status, message = refusal.args
            reply = {"error": {"code": code, "status": status, "message": message}}
        except Exception as fault:  # a request or a reply that the real service would not know
            self.server.faults.append(f"{self.command} {self.path}: {fault!r}")
            code, reply = 400, {}
        self._send(code, reply)

    def _send(self, code, reply):
        content = json.dumps(reply).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        with contextlib.suppress(ConnectionError):  # a worker that deletes its slice gets no answer
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def _answer(self, path, query, body):
        if path == "compute/v1/projects/mine":  # gcloud looks for keys in the project's metadata
            return {"name": "mine", "commonInstanceMetadata": {}}
        (method,) = (
            method
            for method in methods()
            if method["httpMethod"] == self.command
            and re.fullmatch(re.sub(r"{\w+}", "[^/:]+", method["flatPath"]), path)
        )
        assert query.keys() <= method["parameters"].keys() | DOCUMENT["parameters"].keys()
        check(body, method.get("request", {"type": "object", "properties": {}}))
        name = path.removeprefix("v2/").partition(":")[0]
        reply = getattr(self.server, "_".join(method["id"].split(".")[-2:]))(name, query, body)
        check(reply, method["response"])
        return reply

    def log_message(self, *arguments):
        pass
