"""What stands before transformers' app: only known callers, routes and fields get through."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import schema

_HEALTH = "GET /health"
_ROUTES: dict[str, type[schema.Request] | None] = {
    "POST /v1/chat/completions": schema.Chat,
    "POST /v1/completions": schema.Completion,
    "GET /v1/models": None,
    _HEALTH: None,
}


def error_response(status: int, message: str) -> JSONResponse:
    """In the form that OpenAI's clients read."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": None, "code": None}
    return JSONResponse(
        {"error": error}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None
    )


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _names_this_machine(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return name == "localhost" or is_loopback(name)


@dataclass(frozen=True)
class Guard:
    """`is_local` says that the server listens on a loopback address."""

    app: ASGIApp
    key: bytes | None
    is_local: bool
    most_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._admit(Request(scope, receive))
        except HTTPException as refusal:
            return await error_response(refusal.status_code, refusal.detail)(scope, receive, send)
        except ClientDisconnect:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        headers = [(b"content-type", b"application/json")]
        return await self.app({**scope, "headers": headers}, replay, send)

    async def _admit(self, request: Request) -> bytes:
        route = f"{request.method} {request.scope['path']}"
        if self.key is None:
            self._check_is_no_web_page(request.headers)
        elif route != _HEALTH:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if (
                not hmac.compare_digest(given.encode("latin-1"), self.key)
                or scheme.lower() != "bearer"
            ):
                raise HTTPException(
                    401, "the API key is missing or wrong: send it as a Bearer token"
                )
        if route not in _ROUTES:
            raise HTTPException(404, f"{route:.100} is not served; these are: {', '.join(_ROUTES)}")
        body, kind = await self._read(request), _ROUTES[route]
        try:
            return b"" if kind is None else schema.checked(kind, body)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None

    def _check_is_no_web_page(self, headers: Headers) -> None:
        """Any page in the user's browser can post here, or point its own name at this machine."""
        host, way_out = headers.get("host", ""), "start the server with --api-key"
        if self.is_local and not _names_this_machine(host):
            raise HTTPException(403, f"the Host {host!r:.100} is not localhost: {way_out}")
        if (origin := headers.get("origin")) not in (None, f"http://{host}"):
            raise HTTPException(403, f"a page of the Origin {origin!r:.100} is refused: {way_out}")

    async def _read(self, request: Request) -> bytes:
        too_large = HTTPException(
            413, f"the body is too large: the limit is {self.most_bytes:,} bytes"
        )
        if int(request.headers.get("content-length", 0)) > self.most_bytes:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self.most_bytes:
                raise too_large
        return bytes(body)
