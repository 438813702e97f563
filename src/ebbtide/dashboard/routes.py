"""The page's files, and the three requests that it makes.

A token comes only in the Authorization header. No browser adds that by itself, and none lets
another site add it, since no cross-origin request is ever approved.
"""

import asyncio
import contextlib
import re
from concurrent.futures import Future
from importlib import resources
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct

from ebbtide.dashboard.visitors import Forbidden, Visitors
from ebbtide.model import messages as m
from ebbtide.model.errors import AuthError, EbbtideError, NotFound, Refused
from ebbtide.model.overview import MAX_ROWS, Overview
from ebbtide.model.status import LogPiece

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=2**53)]
Name = Annotated[str, Meta(max_length=200)]

MAX_BODY_BYTES = 4096
MAX_DEADLINE_S = 365 * 86400
_VISITORS = web.AppKey("visitors", Visitors)
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATUSES = (
    (AuthError, 401),
    (Forbidden, 403),
    (NotFound, 404),
    (Refused | msgspec.DecodeError | UnicodeError, 400),
    (EbbtideError, 503),
)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class OverviewQuery(Struct, forbid_unknown_fields=True):
    rows: Annotated[int, Meta(ge=0, le=MAX_ROWS)] = 25
    match: Name = ""
    skip: Count = 0


class LogQuery(Struct, forbid_unknown_fields=True):
    job: Name
    offset: Count = 0


class DrainOrder(Struct, forbid_unknown_fields=True):
    node: Name
    deadline: Annotated[float, Meta(ge=0, le=MAX_DEADLINE_S)] | None = None


def application(visitors: Visitors) -> web.Application:
    app = web.Application(middlewares=[_explain_errors], client_max_size=MAX_BODY_BYTES)
    app[_VISITORS] = visitors
    app.on_response_prepare.append(_add_headers)
    app.router.add_get("/api/overview", _overview)
    app.router.add_get("/api/log", _log)
    app.router.add_post("/api/drain", _drain)
    for file in (resources.files(__package__) / "static").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" + file.name.removesuffix("index.html")
            app.router.add_get(path, _file(file.read_bytes(), kind))
    return app


async def _overview(request: web.Request) -> web.Response:
    token, query = _token(request), _query(request, OverviewQuery)
    async with request.app[_VISITORS].session(token) as session:
        asked = session.ask(Overview, m.GetOverview, query.rows, True, query.match, query.skip)
        return _json(await _answer(asked))


async def _log(request: web.Request) -> web.Response:
    """Bytes, not text, since a piece may end inside a character."""
    token, query = _token(request), _query(request, LogQuery)
    async with request.app[_VISITORS].session(token) as session:
        piece = await _answer(session.ask(LogPiece, m.ReadLog, query.job, query.offset, False))
    return web.Response(body=piece.data, headers={"Log-Offset": str(piece.offset)})


async def _drain(request: web.Request) -> web.Response:
    token = _token(request)
    order = msgspec.json.decode(await request.read(), type=DrainOrder)
    async with request.app[_VISITORS].session(token) as session:
        drained = session.ask(None, m.DrainNode, order.node, order.deadline)
        # That is answered when the node is empty, or at once if it is refused. The head takes
        # questions in order, so any refusal has come by the time that a second one is answered.
        with contextlib.suppress(NotFound):
            await _answer(session.ask(str, m.WhyNode, order.node))
        if drained.done():
            drained.result()
    return _json({"node": order.node}, status=202)


def _file(body: bytes, kind: str) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8")

    return handle


def _token(request: web.Request) -> str:
    if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        raise Forbidden("this request comes from another site")
    found = re.fullmatch("Bearer ([!-~]{1,1000})", request.headers.get("Authorization", ""))
    if found is None:
        raise AuthError("this needs a token, in the header Authorization: Bearer TOKEN")
    return found[1]


def _query(request: web.Request, kind: type[T]) -> T:
    return msgspec.convert(dict(request.query), kind, strict=False)


async def _answer(future: Future[Any]) -> Any:
    """A question cannot be taken back, so a timeout must not cancel its future."""
    answer = asyncio.wrap_future(future)
    answer.add_done_callback(asyncio.Future.exception)  # Its visitor may have left.
    return await asyncio.shield(answer)


def _json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


@web.middleware
async def _explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        for kind, status in _STATUSES:
            if isinstance(error, kind):
                return _json({"error": str(error)}, status)
        raise


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
