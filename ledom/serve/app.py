"""The HTTP application: routes, access control, admission, and errors in OpenAI's format."""

import asyncio
import hmac
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ledom.errors import InputError, LedomError, ServerError
from ledom.serve.completions import create_completion, encode_event_stream
from ledom.serve.listener import API_KEY_VARIABLE, is_loopback_host
from ledom.serve.rerank import rerank_candidates
from ledom.serve.schemas import MAX_BODY_BYTES, MAX_REQUEST_SEQUENCES, ApiError, CompletionBody, RerankBody
from ledom.serve.served_model import ServedModel
from ledom.utils.logging import log

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def create_app(model: ServedModel, api_key: str, max_sequences: int) -> FastAPI:
    """Return the application, which answers 429 while `max_sequences` sequences are queued or running."""
    sequence_count, start_time = 0, int(time.time())

    async def check_access(request: Request) -> None:
        _check_access(request, api_key)

    async def handle_request[Body: (CompletionBody, RerankBody)](
        request: Request, body_type: type[Body], respond: Callable[[Body], Awaitable[Response]]
    ) -> Response:
        nonlocal sequence_count
        try:
            body = body_type.from_fields(await _read_json(request))
            model.check_name(body.model)
            if body.sequence_count > (limit := min(MAX_REQUEST_SEQUENCES, max_sequences)):
                message = f"the request has {body.sequence_count} sequences (prompts x n, or candidates)"
                raise ApiError(400, f"{message}; the limit is {limit}")
            if sequence_count + body.sequence_count > max_sequences:
                message = f"the server is overloaded: {sequence_count} sequences are queued or running"
                raise ApiError(429, f"{message}, and --max-sequences is {max_sequences}")
            sequence_count += body.sequence_count
            try:
                return await _cancel_on_disconnect(request, respond(body))
            finally:
                sequence_count -= body.sequence_count
        except (Exception, asyncio.CancelledError) as error:
            return await _build_error_response(request, error)

    # The generated documentation pages are disabled, because they load scripts from another host.
    app = FastAPI(openapi_url=None, dependencies=[Depends(check_access)])
    app.add_exception_handler(ApiError, _build_error_response)
    app.add_exception_handler(HTTPException, _build_error_response)
    model_fields = {"id": model.name, "object": "model", "created": start_time, "owned_by": "ledom"}
    model_fields |= {"direction": model.lm.direction, "max_model_len": model.lm.context}

    @app.get("/health")
    async def get_health() -> Response:
        return _build_json_response({"sequences": sequence_count, "max_sequences": max_sequences})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return _build_json_response({"object": "list", "data": [model_fields]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        model.check_name(name)
        return _build_json_response(model_fields)

    @app.post("/v1/completions")
    async def post_completions(request: Request) -> Response:
        async def respond(body: CompletionBody) -> Response:
            completion = await create_completion(model, body)
            if body.stream:
                events = encode_event_stream(completion, body.stream_options.include_usage)
                return Response(events, media_type="text/event-stream")
            return _build_json_response(completion)

        return await handle_request(request, CompletionBody, respond)

    @app.post("/v1/rerank")
    async def post_rerank(request: Request) -> Response:
        async def respond(body: RerankBody) -> Response:
            return _build_json_response(await rerank_candidates(model, body))

        return await handle_request(request, RerankBody, respond)

    return app


def _check_access(request: Request, api_key: str) -> None:
    if api_key:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode("latin-1"), api_key.encode()):
            raise ApiError(401, "the API key is missing or incorrect; send it as `Authorization: Bearer KEY`")
    # A web page can point its own domain at a loopback address (DNS rebinding), but cannot choose the Host header.
    elif not is_loopback_host(host := re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]")):
        raise ApiError(403, f"the Host header must be a loopback host unless {API_KEY_VARIABLE} is set: {host!r:.60}")


async def _read_json(request: Request) -> Any:
    # A web page can send this content type to another origin only after a CORS preflight, which is never granted.
    if (content_type := request.headers.get("content-type", "")).partition(";")[
        0
    ].strip().lower() != "application/json":
        raise ApiError(415, f"Content-Type must be application/json, not {content_type!r:.60}")
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise ApiError(413, f"the request body exceeds the limit of {MAX_BODY_BYTES:,} bytes")
    try:
        return orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))  # a file sent by curl may start with a BOM
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None


async def _cancel_on_disconnect(request: Request, response: Awaitable[Response]) -> Response:
    """Await `response`. If the client disconnects first, cancel it and raise `ClientDisconnect`."""
    # After the body, the only ASGI message is http.disconnect.
    response_task, disconnect_task = asyncio.ensure_future(response), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([response_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if not response_task.done():
            raise ClientDisconnect
        return response_task.result()
    finally:
        response_task.cancel()
        disconnect_task.cancel()


async def _build_error_response(request: Request, error: BaseException) -> Response:
    message, headers = str(error), {}
    match error:
        case ApiError():
            status_code = error.status_code
        case HTTPException():
            status_code, headers = error.status_code, dict(error.headers or {})
            endpoints = "GET /health, GET /v1/models, POST /v1/completions and POST /v1/rerank"
            message = f"{error.detail}: {request.method} {request.scope['path']:.60}; the endpoints are {endpoints}"
        case InputError():
            status_code = 400
        case ClientDisconnect():
            status_code = 499  # nginx's convention; the response is never sent
        case asyncio.CancelledError():  # by uvicorn, after the shutdown timeout
            status_code, message = 503, "the server is shutting down"
        case LedomError():
            status_code = 502 if isinstance(error, ServerError) else 500
            log.warning(f"a request failed: {error}")
        case _:
            status_code, message = 500, f"internal error ({type(error).__name__}); the server's log has the traceback"
            log.error("A request failed", exc_info=error)
    headers |= {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status_code, {})
    error_type = _ERROR_TYPES.get(status_code, "invalid_request_error" if status_code < 500 else "server_error")
    param = error.param if isinstance(error, ApiError) else None
    content = orjson.dumps({"error": {"message": message, "type": error_type, "param": param, "code": None}})
    return Response(content, status_code, headers, "application/json")


def _build_json_response(value: Any) -> Response:
    return Response(orjson.dumps(value), media_type="application/json")
