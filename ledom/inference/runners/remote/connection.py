"""Sends JSON requests to one server from a background event loop, with timeouts, retries and an API key."""

import asyncio
import os
import re
import threading
import weakref
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from itertools import count
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from ledom.errors import InputError, ServerError
from ledom.utils.storage.retry import schedule_retry

API_KEY_VARIABLE = "LEDOM_SERVER_API_KEY"
_TIMEOUT_VARIABLE = "LEDOM_SERVER_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 300
_CONNECT_TIMEOUT_SECONDS = 10


class KVCacheFullError(ServerError):
    """llama.cpp's slots share one KV cache, and the concurrent requests overflowed it."""


class _StatusError(Exception):
    """Unlike aiohttp's `ClientResponseError`, this does not hold the request's headers, which include the API key."""

    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        super().__init__(f"HTTP {status}: {body.decode(errors='replace')}")
        self.status, self.headers = status, headers


class Connection:
    """An HTTP session, which closes when it is garbage-collected. It follows no redirect and uses no proxy."""

    def __init__(self, url: str) -> None:
        self.url = parse_server_url(url)
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError(f"{API_KEY_VARIABLE} must contain only printable ASCII characters")
        self._timeout_seconds = read_positive_integer(_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT_SECONDS)
        self._has_responded = False
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_run_loop, args=[self._loop], name="ledom-server-connection", daemon=True)
        thread.start()
        self._session = self.run_coroutine(self._create_session())
        weakref.finalize(self, _close_session, self._session, self._loop, thread)

    def submit_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `coroutine` on the event loop. Cancelling the future closes its socket, which frees the server."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the result of `coroutine`, and cancel it if the calling thread is interrupted."""
        future = self.submit_coroutine(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()

    async def request_json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body` to `path`, or GET `path` if there is no body, and return the parsed response."""
        data = None if body is None else orjson.dumps(body)
        for attempt in count(1):
            try:
                async with self._session.request(
                    "POST" if data else "GET", self.url + path, data=data, allow_redirects=False
                ) as response:
                    self._has_responded, content = True, await response.read()
                if response.status != 200:
                    raise _StatusError(response.status, response.headers, content)
                return orjson.loads(content)
            except (_StatusError, aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError) as error:
                failure = self._convert_error(error, path)
                # A server that has never responded probably has a mistyped URL.
                can_retry = self._has_responded and not isinstance(failure, KVCacheFullError)
                delay = schedule_retry(error, attempt, self.url + path) if can_retry else None
            if delay is None:
                raise failure  # outside the handler, so that no traceback shows the unredacted cause
            await asyncio.sleep(delay)

    def quote_text(self, text: object) -> str:
        """Return the server's `text` for a message: shortened, with control characters escaped and no API key."""
        text = str(text)
        for spelling in (self._api_key, orjson.dumps(self._api_key).decode()[1:-1]) if self._api_key else ():
            text = text.replace(spelling, "[API key]")
        return repr(text[:400])[1:-1]

    async def _create_session(self) -> aiohttp.ClientSession:
        authorization = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        return aiohttp.ClientSession(
            # The runner bounds the concurrency. uvicorn and llama.cpp close a connection after 5 idle seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers={"Content-Type": "application/json"} | authorization,
            timeout=aiohttp.ClientTimeout(self._timeout_seconds, sock_connect=_CONNECT_TIMEOUT_SECONDS),
        )

    def _convert_error(self, error: Exception, path: str) -> InputError | ServerError:
        message = f"{self.url}{path}: {self.quote_text(error) or type(error).__name__}"
        if isinstance(error, orjson.JSONDecodeError):
            return ServerError(f"{self.url}{path}: the response is not JSON")
        if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError):
            return ServerError(f"{self.url}{path}: no response within {_TIMEOUT_VARIABLE}={self._timeout_seconds} s")
        status = error.status if isinstance(error, _StatusError) else 0
        if status in (401, 403):
            return ServerError(f"{message}; set {API_KEY_VARIABLE} to the server's API key")
        if 300 <= status < 400:
            return ServerError(f"{message}; redirects are not followed, so give the final URL")
        if status == 500 and "Context size has been exceeded" in message:
            return KVCacheFullError(message)
        return InputError(message) if status in (400, 413, 422) else ServerError(message)


def parse_server_url(url: str) -> str:
    """Return `url` without a final /v1. The errors omit `url`, which may contain a secret."""
    if set(url) & set("@?#"):
        raise InputError(f"a server URL cannot have a user, a query or a fragment; put a key in {API_KEY_VARIABLE}")
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("a server URL must have the form http://HOST:PORT/v1 or https://HOST/v1")
    return f"{parts.scheme}://{parts.netloc}{re.sub(r'(/v1(/completions)?)?/*$', '', parts.path)}"


def read_positive_integer(variable: str, default: int) -> int:
    """Return the value of the environment variable `variable`, or `default` if it is unset or empty."""
    value = os.environ.get(variable, "").strip() or str(default)
    if not value.isdecimal() or not int(value):
        raise InputError(f"{variable} must be a positive integer, not {value!r}")
    return int(value)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # cancels the remaining tasks and closes the loop
        runner.get_loop().run_forever()


def _close_session(session: aiohttp.ClientSession, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def close_and_stop() -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await session.close()
        loop.stop()

    if thread.is_alive():  # it is not in a forked process
        asyncio.run_coroutine_threadsafe(close_and_stop(), loop)
        if thread is not threading.current_thread():
            thread.join(_CONNECT_TIMEOUT_SECONDS)
