"""The page's addresses, and the guard before all of them."""

import hmac
import io
import json
from collections.abc import Callable
from typing import Any

import flask
from PIL import Image
from werkzeug.exceptions import HTTPException

from coaching_jax.apps.label.sitting import Sitting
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


def make_app(sitting: Sitting, token: str, port: int, when_told_of_the_end: Callable[[], None]) -> flask.Flask:
    app = flask.Flask(__name__, static_folder="page", static_url_path="/page")
    app.config["MAX_CONTENT_LENGTH"] = _MAX_REQUEST_BYTES
    _guard(app, token, port)

    def answer(act: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        """What `act` makes of the request's JSON, and the state after it."""
        if flask.request.args.get("sitting", sitting.name) != sitting.name:
            flask.abort(403, "This page is from an earlier sitting.")
        asked = flask.request.get_json() if flask.request.method == "POST" else {}
        with sitting.lock:
            try:
                result = act(asked)
            except (KeyError, TypeError, AttributeError) as error:
                raise UserError(f"The request is malformed: {error}.") from error
            sitting.keep_up()
            if sitting.finished:
                when_told_of_the_end()
            return result | {"state": sitting.state()}

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/images/<int:number>/<any(small, large):size>")
    def image(number: int, size: str) -> flask.Response:
        if number >= len(sitting.table):
            flask.abort(404)
        response = flask.Response(_jpeg(sitting.table, number, _SIDES[size]), mimetype="image/jpeg")
        response.cache_control.private = True
        response.cache_control.max_age = 600  # the page's addresses differ from sitting to sitting
        return response

    @app.get("/api/state")
    def state() -> dict[str, Any]:
        return answer(lambda _: {})

    @app.post("/api/next")
    def next_cards() -> dict[str, Any]:
        return answer(
            lambda asked: {
                "held": sitting.cards(asked["held"]),
                "cards": sitting.next_cards(asked["taken"], asked["turn"]),
            }
        )

    @app.post("/api/view")
    def view() -> dict[str, Any]:
        return answer(lambda asked: sitting.view(asked["name"], asked.get("class", ""), asked.get("offset", 0)))

    @app.post("/api/labels")
    def label() -> dict[str, Any]:
        return answer(lambda asked: {"undo": sitting.label(asked["changes"])})

    @app.post("/api/classes")
    def add_class() -> dict[str, Any]:
        return answer(lambda asked: {"name": sitting.add_class(asked["name"])})

    @app.post("/api/rename")
    def rename() -> dict[str, Any]:
        return answer(lambda asked: sitting.rename(asked["old"], asked["new"]))

    @app.post("/api/finish")
    def finish() -> dict[str, Any]:
        return answer(lambda _: sitting.finish() or {})  # type: ignore[func-returns-value]

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    @app.errorhandler(images.DamagedImage)
    @app.errorhandler(HTTPException)
    def refuse(error: Exception) -> flask.Response:
        status = error.code if isinstance(error, HTTPException) else 507 if isinstance(error, OSError) else 400
        reason = error.description if isinstance(error, HTTPException) else str(error)
        return flask.Response(json.dumps({"error": reason}), status, mimetype="application/json")

    return app


def _guard(app: flask.Flask, token: str, port: int) -> None:
    """Other users of this machine lack the token. Other sites in the user's browser have another Host or Origin."""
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
            flask.abort(403, "Open the address that `coaching label` printed, with its token.")

    @app.after_request
    def harden(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        if response.mimetype != "image/jpeg":
            response.headers["Cache-Control"] = "no-store"
        if response.status_code < 400 and is_token(flask.request.args.get("token")):
            response.set_cookie(cookie, token, httponly=True, samesite="Strict")
        return response


def _jpeg(table: ImageTable, number: int, side: int) -> bytes:
    """Never the file itself: a browser cannot show every format, and must show the pixels that the model sees."""
    (content,) = table.read([number])
    image = images.decode(content, table.depth)
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=90)
    return encoded.getvalue()
