"""The ASGI application of one worker."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from zoo.serving.access import AccessPolicy
from zoo.serving.metrics import ServerMetrics, render_metrics
from zoo.serving.openapi import build_openapi_document
from zoo.serving.request_body import MAX_BODY_BYTES, ParsedRequest, RequestError, parse_request
from zoo.serving.served_model import ServedModel
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import CorruptFileError

# Up to these sizes a request is scored on the event loop, where it takes less time than a thread switch would add.
MAX_INLINE_BYTES = 128 << 10
MAX_INLINE_ROWS = 256
MAX_QUEUED_REQUESTS = 64
BODY_TIMEOUT_SECONDS = 30
MAX_ERROR_LENGTH = 2000  # a message may quote a cell

type Message = dict[str, Any]
type Receive = Callable[[], Awaitable[Message]]
type Header = tuple[bytes, bytes]

_ROUTE_METHODS = {"/predict": "POST", "/health": "GET", "/ready": "GET", "/metrics": "GET", "/openapi.json": "GET"}
_PUBLIC_PATHS = ("/health", "/ready")
_JSON_HEADERS = ((b"content-type", b"application/json"),)
_logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Response:
    status: int
    body: bytes
    headers: tuple[Header, ...] = _JSON_HEADERS


class ScoringApplication:
    """Serves `model`, which another thread may replace at any time, to the clients that `policy` admits."""

    def __init__(self, policy: AccessPolicy) -> None:
        self.model: ServedModel | None = None
        self.is_draining = False
        self.metrics = ServerMetrics()
        self._policy = policy
        self._executor = ThreadPoolExecutor(1)
        self._queued_request_count = 0

    async def __call__(self, scope: Message, receive: Receive, send: Callable[[Message], Awaitable[None]]) -> None:
        """Answer the HTTP request `scope`, with the ASGI channels `receive` and `send`."""
        start_time = time.perf_counter()
        try:
            response = await self._route_request(scope, receive)
        except RequestError as error:
            response = _create_error_response(error.status, str(error))
        except Exception:
            _logger.exception("A request failed.")
            response = _create_error_response(HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error: see the server's log.")
        if scope["path"] == "/predict":
            self.metrics.record_response(response.status, time.perf_counter() - start_time)
        headers = (*response.headers, (b"content-length", b"%d" % len(response.body)))
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body})

    async def _route_request(self, scope: Message, receive: Receive) -> _Response:
        path = scope["path"]
        headers = dict(scope["headers"])
        if not self._policy.is_host_allowed(headers.get(b"host")):
            raise RequestError(HTTPStatus.FORBIDDEN, "The Host header must be localhost or a loopback address.")
        if path not in _PUBLIC_PATHS and not self._policy.is_authorized(headers.get(b"authorization", b"")):
            message = "Send the server's token in the header `Authorization: Bearer TOKEN`."
            return _create_error_response(HTTPStatus.UNAUTHORIZED, message, (b"www-authenticate", b"Bearer"))
        method = _ROUTE_METHODS.get(path)
        if method is None:
            raise RequestError(HTTPStatus.NOT_FOUND, f"Unknown path. The paths are {', '.join(_ROUTE_METHODS)}.")
        if scope["method"] != method and (scope["method"], method) != ("HEAD", "GET"):
            allow_header = (b"allow", method.encode())
            return _create_error_response(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} requires {method}.", allow_header)
        if method == "GET":
            return self._get_resource(path)
        _check_body_size(int(headers.get(b"content-length", 0)))
        return await self._predict(await _read_body(receive))

    def _get_resource(self, path: str) -> _Response:
        if path == "/health":
            return _Response(200, b'{"status":"ok"}')
        if path == "/metrics":
            return _Response(200, render_metrics(self.model), ((b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode()),))
        model = self._get_model()
        if path == "/openapi.json":
            requires_token = self._policy.token is not None
            document = build_openapi_document(model.input_schema, model.identity["run_id"], requires_token)
            return _Response(200, msgspec.json.encode(document))
        if self.is_draining:
            raise RequestError(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down.")
        return _Response(200, msgspec.json.encode({"status": "ready", "model": model.identity}))

    def _get_model(self) -> ServedModel:
        if self.model is None:
            raise RequestError(HTTPStatus.SERVICE_UNAVAILABLE, "The model is loading. Wait until /ready returns 200.")
        return self.model

    async def _predict(self, content: bytes) -> _Response:
        model = self._get_model()
        if len(content) <= MAX_INLINE_BYTES and not model.requires_history:
            request = parse_request(content, model.input_schema)
            if len(request.rows) <= MAX_INLINE_ROWS:
                return self._score_request(model, request)
        if self._queued_request_count >= MAX_QUEUED_REQUESTS:
            message = f"{MAX_QUEUED_REQUESTS} large requests are already queued. Retry later."
            return _create_error_response(HTTPStatus.TOO_MANY_REQUESTS, message, (b"retry-after", b"1"))
        self._queued_request_count += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, self._score_content, model, content)
        finally:
            self._queued_request_count -= 1

    def _score_content(self, model: ServedModel, content: bytes) -> _Response:
        return self._score_request(model, parse_request(content, model.input_schema))

    def _score_request(self, model: ServedModel, request: ParsedRequest) -> _Response:
        try:
            scores = model.scorer.score_request(request.rows, request.context)
        except CorruptFileError:
            raise
        except UserError as error:
            raise RequestError(HTTPStatus.UNPROCESSABLE_CONTENT, str(error)) from None
        probabilities = scores.probability.tolist()
        self.metrics.record_scores(scores, sum(probabilities))
        body = {"probabilities": probabilities, "model": model.encoded_identity, "warnings": scores.warnings}
        return _Response(200, msgspec.json.encode(body))


async def _read_body(receive: Receive) -> bytes:
    """Return the body from `receive`. The size limit is checked on each part, since a chunked body declares none."""
    message = await receive()
    if not message.get("more_body"):
        return message.get("body", b"")
    content = bytearray(message["body"])
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            while message.get("more_body"):
                message = await receive()
                content += message.get("body", b"")
                _check_body_size(len(content))
    except TimeoutError:
        raise RequestError(HTTPStatus.REQUEST_TIMEOUT, f"The body took over {BODY_TIMEOUT_SECONDS} seconds.") from None
    return bytes(content)


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        message = f"The body exceeds the limit of {MAX_BODY_BYTES:,} bytes. Split the request."
        raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, message)


def _create_error_response(status: HTTPStatus, message: str, *extra_headers: Header) -> _Response:
    body = msgspec.json.encode({"error": message[:MAX_ERROR_LENGTH]})
    return _Response(status.value, body, (*_JSON_HEADERS, *extra_headers))
