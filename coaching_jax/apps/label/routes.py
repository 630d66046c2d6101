"""The server's routes, and the access check in front of all of them."""

import hmac
import io
from collections.abc import Callable
from typing import Any

import flask
from PIL import Image
from werkzeug.exceptions import HTTPException

from coaching_jax.apps.label.session import LabelingSession
from coaching_jax.data import images
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError

_SIDES = {"small": 320, "large": 1280}
_MAX_REQUEST_BYTES = 2**24
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# It has no style sheet, which would need the token.
_REFUSAL_PAGE = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Coaching</title>
<main><h1>This page cannot be shown</h1><p>{{ message }}</p></main>
"""


def make_app(session: LabelingSession, token: str, port: int, on_final_answer: Callable[[], None]) -> flask.Flask:
    app = flask.Flask(__name__, static_folder="page", static_url_path="/page")
    app.config["MAX_CONTENT_LENGTH"] = _MAX_REQUEST_BYTES
    _guard(app, token, port)
    # Each action maps the JSON body of a POST to the JSON of its answer.
    actions: dict[str, Callable[[Any], dict[str, Any]]] = {
        "state": lambda _: {},
        "next": lambda body: session.views.queue(body["tab"], body["held"], body["unsaved"]),
        "leave": lambda body: session.views.leave_queue(body["tab"]),
        "view": lambda body: session.views.grid(body["name"], body["class"], body["offset"]),
        "change": session.change,
    }

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/images/<int:number>/<any(small, large):size>")
    def image(number: int, size: str) -> flask.Response:
        if number >= len(session.table):
            flask.abort(404)
        response = flask.Response(_jpeg(session.table, number, _SIDES[size]), mimetype="image/jpeg")
        response.cache_control.private = True
        response.cache_control.max_age = 600  # the page's addresses differ from session to session
        return response

    @app.post(f"/api/<any({', '.join(actions)}):action>")
    def api(action: str) -> dict[str, Any]:
        """Runs the action, and adds the session's state to the answer."""
        if flask.request.args.get("session", session.name) != session.name:
            flask.abort(403, "Reload it to join the new one.")
        body = flask.request.get_json()
        with session.lock:
            session.sync()
            try:
                answer = actions[action](body) | {"state": session.state(body["tab"])}
            except (KeyError, TypeError, AttributeError) as error:
                raise UserError(f"The request is malformed: {error}.") from error
            if session.finished:
                on_final_answer()
            return answer

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    @app.errorhandler(images.DamagedImage)
    @app.errorhandler(HTTPException)
    def refuse(error: Exception) -> tuple[dict[str, Any] | str, int]:
        if isinstance(error, HTTPException):
            message, status = error.description, error.code or 500
        else:
            message, status = str(error), 500 if isinstance(error, OSError) else 400
        if flask.request.method == "POST":
            return {"error": message}, status
        return flask.render_template_string(_REFUSAL_PAGE, message=message), status

    return app


def _guard(app: flask.Flask, token: str, port: int) -> None:
    """Refuses other users of this machine, who lack the token, and other sites, whose Host or Origin differs."""
    hosts = {f"{name}:{port}" for name in ("127.0.0.1", "localhost")}
    cookie = f"coaching_{port}"  # a browser does not keep cookies apart by their ports

    def is_token(given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), token.encode())

    @app.before_request
    def check() -> None:
        request = flask.request
        host = request.headers.get("Host")
        if host not in hosts or request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            flask.abort(403, "This server answers only its own page.")
        if not is_token(request.args.get("token")) and not is_token(request.cookies.get(cookie)):
            flask.abort(403, "Open the address that the running `coaching label` printed. Each start has a new one.")

    @app.after_request
    def harden(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        if response.mimetype != "image/jpeg":
            response.headers["Cache-Control"] = "no-store"
        if response.status_code < 400 and is_token(flask.request.args.get("token")):
            response.set_cookie(cookie, token, httponly=True, samesite="Strict")
        return response


def _jpeg(table: ImageTable, number: int, side: int) -> bytes:
    """Encodes the image anew, since a browser cannot show every format, and must show what the model sees."""
    (content,) = table.read([number])
    image = images.decode(content, table.depth)
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=90)
    return encoded.getvalue()
