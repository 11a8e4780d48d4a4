"""The coordinator's HTTPS server, on a thread of the user's process."""

import asyncio
import contextlib
import datetime
import ipaddress
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import numpy as np
import uvicorn
from cryptography import x509
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from covey.core.errors import InputError, Refusal, option, warn
from covey.formats import PathLike
from covey.sites import messages
from covey.sites.messages import Header
from covey.sites.studies.study import CERTIFICATE, address
from covey.sites.transport.https.exchange import Exchange, Reply

_AT_ONCE = 8  # large bodies in memory, however many sites there are
_PIECE = 1 << 18  # bytes that are written at a time
_NOTICE = 30  # days before a certificate expires
_SILENCE = 30  # seconds after which a message that has stalled is dropped


@contextlib.contextmanager
def serving(exchange: Exchange, listen: str | None, certificate: PathLike | None) -> Iterator[None]:
    study, app = exchange.study, _App(exchange)
    config = uvicorn.Config(
        app,
        ssl_certfile=certificate or study.path / CERTIFICATE,
        ssl_keyfile=None if certificate else exchange.key.path,
        interface="asgi3",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=4 * len(study.sites) + 256,
        timeout_keep_alive=600,
    )
    try:
        config.load()
    except ssl.SSLError:
        raise InputError(
            f"{config.ssl_certfile} is not a certificate that goes with its key. For "
            f"{option('certificate')}, put the chain and its private key into one PEM file."
        ) from None
    _check_dates(Path(config.ssl_certfile or ""), is_the_studys=not certificate)
    server, loop = uvicorn.Server(config), asyncio.new_event_loop()

    async def run() -> None:
        task = asyncio.create_task(server.serve([listener]))
        await stopping.wait()
        server.should_exit = server.force_exit = True
        await task
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        app.close()
        await asyncio.gather(*server.server_state.tasks, asyncio.sleep(0), return_exceptions=True)

    with contextlib.closing(loop), _listener(study.url, listen) as listener:
        stopping = asyncio.Event()
        exchange.wake = lambda: loop.call_soon_threadsafe(app.wake)  # type: ignore[assignment]
        thread = threading.Thread(target=loop.run_until_complete, args=[run()], daemon=True)
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stopping.set)
            thread.join()


def _check_dates(path: Path, is_the_studys: bool) -> None:
    """No site would accept a certificate that has expired, and the coordinator would only wait."""
    end = x509.load_pem_x509_certificates(path.read_bytes())[0].not_valid_after_utc
    left = end - datetime.datetime.now(datetime.UTC)
    cure = "`covey study change --url` makes a new one" if is_the_studys else "Get a new one"
    if left.days < 0:
        raise InputError(f"The certificate {path} expired on {end:%Y-%m-%d}. {cure}.")
    if is_the_studys and left.days < _NOTICE:
        warn(f"The certificate {path} expires on {end:%Y-%m-%d}. {cure}.")


def _listener(url: str, listen: str | None) -> socket.socket:
    """By default it listens at the address's port: on loopback if that is its host, else on all."""
    host, port = address(url if listen is None else f"https://{listen}")
    if listen is None and not _is_loopback(host):
        host = ""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise InputError(
            f"The coordinator cannot listen on the port {port}: {error.strerror}. Stop whatever "
            f"uses it, or have it forwarded to another and give {option('listen', 'HOST:PORT')}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class _App:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._closed = exchange, False
        self._room, self._news = asyncio.Semaphore(_AT_ONCE), asyncio.Event()

    def wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    def close(self) -> None:
        self._closed = True
        self.wake()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            header, body = await self._reply(Request(scope, receive))
        except (Refusal, TimeoutError, ClientDisconnect) as error:
            if refused := isinstance(error, Refusal):
                self._exchange.refused(f"From {(scope['client'] or '?')[0]}: {error}")
            text = PlainTextResponse(str(error), 403 if refused else 408, {"Connection": "close"})
            return await text(scope, receive, send)
        start = messages.sealed(self._exchange.key, header, body)
        fields = [(b"content-length", b"%d" % (len(start) + body.size)), (b"content-type", _BYTES)]
        await send({"type": "http.response.start", "status": 200, "headers": fields})
        parts = [
            piece[at : at + _PIECE] for piece in body.pieces for at in range(0, len(piece), _PIECE)
        ]
        held = bytearray(start)
        for part in parts:
            held += part
            if len(held) >= _PIECE:
                await send({"type": "http.response.body", "body": held, "more_body": True})
                held = bytearray()
        await send({"type": "http.response.body", "body": held})

    async def _reply(self, request: Request) -> Reply:
        stream, start = request.stream(), b""
        while len(start) < (size := messages.header_size(start)):
            start += await _more(stream)
        header, reply = self._exchange.admit(start[:size])
        if reply is None:
            async with self._room if header.size > _PIECE else contextlib.nullcontext():
                reply = self._exchange.receive(header, await _body(header, start[size:], stream))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(messages.POLL if header.session else 0):
                while not (self._closed or (reply := reply or self._exchange.instruction(header))):
                    await self._news.wait()
        return reply or self._exchange.nothing(header)


_BYTES = b"application/octet-stream"


async def _more(stream: AsyncIterator[bytes]) -> bytes:
    async with asyncio.timeout(_SILENCE):
        piece = await anext(stream, b"")
    if not piece:
        raise Refusal("It is cut short, or is no message of covey's.")
    return piece


async def _body(header: Header, piece: bytes, stream: AsyncIterator[bytes]) -> np.ndarray:
    body, at = np.empty(header.size, np.uint8), 0
    while True:
        if at + len(piece) > header.size:
            raise Refusal(f"It is longer than {header.sender} signed.")
        body.data[at : at + len(piece)] = piece
        if (at := at + len(piece)) == header.size:
            messages.verified(header, body)
            return body
        piece = await _more(stream)
