"""The application and its guards: the token, the content policy, and errors as pages."""

import logging
import secrets
import socket
from contextlib import ExitStack
from typing import Any, Self

import msgspec
import psycopg
from flask import Flask, Response, redirect, render_template, request
from flask.typing import ResponseReturnValue
from markupsafe import Markup
from waitress.server import create_server
from werkzeug.exceptions import Forbidden, HTTPException

from turnlog import InvalidInput, NotFound, TaskErased, TurnlogError
from turnlog._tools.cli.terminal import counted, inert
from turnlog._tools.comparison import RECONSTRUCTION, WHOLE, as_json, how_made, what_was_shared
from turnlog._tools.inspector import conversation, overviews, reading, text

_HOST = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def _admit(token: str, cookie: str) -> ResponseReturnValue | None:
    """The printed address trades its token for a cookie, so that no link has to carry it."""
    given = request.args.get("token", request.cookies.get(cookie, ""))
    if not secrets.compare_digest(given.encode(), token.encode()):
        raise Forbidden("Open the address that turnlog inspect printed: it holds the token.")
    if "token" not in request.args:
        return None
    response = redirect(request.host_url)  # which refuses a host that is not trusted
    response.set_cookie(cookie, token, httponly=True, samesite="Strict")
    return response


def _with_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response


def _refusal(error: HTTPException) -> ResponseReturnValue:
    """Plain text, since without the token there is no style sheet either."""
    return Response(error.description, error.code, mimetype="text/plain")


def _is_any(error: Exception, *kinds: type[Exception]) -> bool:
    """The store raises turnlog's errors, and a plain query psycopg's with the same codes."""
    codes = [code for kind in kinds if issubclass(kind, TurnlogError) for code in kind.sqlstates]
    return isinstance(error, kinds) or getattr(error, "sqlstate", None) in codes


def _error_page(error: Exception) -> ResponseReturnValue:
    # PostgreSQL's details may quote a payload.
    cause = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    if _is_any(error, NotFound, TaskErased):
        status = 404
    elif _is_any(error, InvalidInput, msgspec.ValidationError, psycopg.DataError):
        status = 400
    else:
        status = 503
    return render_template("error.html", cause=cause or str(error)), status


def _spelled_out(value: Any) -> Any:
    """Escaping leaves direction overrides active, and lone surrogates cannot be sent."""
    return inert(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _application(database: reading.Database, token: str, port: int) -> Flask:
    app = Flask(__name__)
    app.config["TRUSTED_HOSTS"] = [_HOST, "localhost"]
    app.extensions["turnlog"] = database
    app.jinja_options = {"finalize": _spelled_out, "trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters.update(counted=counted, as_json=as_json, number="{:,}".format)
    app.jinja_env.filters.update(indented=text.indented, split_at_terms=text.split_at_terms)
    app.jinja_env.filters.update(how_made=how_made, what_was_shared=what_was_shared)
    app.jinja_env.globals.update(tenant=database.tenant, RECONSTRUCTION=RECONSTRUCTION, WHOLE=WHOLE)
    app.jinja_env.globals.update(PICTURES=conversation.PICTURES)
    # A browser shares cookies among the ports of a host.
    app.before_request(lambda: _admit(token, f"turnlog_{port}"))
    app.after_request(_with_headers)
    app.teardown_request(reading.release)
    app.register_error_handler(HTTPException, _refusal)
    for kind in (TurnlogError, psycopg.Error, msgspec.ValidationError):
        app.register_error_handler(kind, _error_page)
    app.register_blueprint(overviews.pages)
    app.register_blueprint(conversation.pages)
    return app


class Inspector:
    """Holds a port of 127.0.0.1 and a few read-only connections."""

    def __init__(self, dsn: str, tenant: str | None = None, port: int = 0) -> None:
        self._held = ExitStack()
        self._socket = self._held.enter_context(socket.create_server((_HOST, port)))
        database = reading.Database(dsn, tenant)
        self._held.enter_context(database.pool)
        port, token = self._socket.getsockname()[1], secrets.token_urlsafe(24)
        self.app = _application(database, token, port)
        self.url = f"http://{_HOST}:{port}/?token={token}"

    def serve(self) -> None:
        """Answer requests until interrupted."""
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of each that waits.
        create_server(self.app, sockets=[self._socket], threads=reading.READERS).run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()
