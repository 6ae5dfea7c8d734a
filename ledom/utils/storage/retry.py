"""Retries storage requests: decides which errors are transient, and how long to wait after each."""

import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from itertools import count
from typing import Any

from ledom.errors import LedomError
from ledom.utils.logging import log

BASE_DELAY_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30
_MAX_REQUESTED_DELAY_SECONDS = 3600
_MAX_ATTEMPTS = 7
_MAX_RATE_LIMITED_ATTEMPTS = 20  # the total backoff exceeds the Hub's five-minute rate-limit window
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
# Class names, so that no client has to be imported. By line: Python and botocore, aiohttp, httpx, botocore.
_CONNECTION_ERRORS = {
    *("ConnectionError", "TimeoutError"),
    *("ClientConnectionError", "ClientPayloadError"),
    *("NetworkError", "TimeoutException", "RemoteProtocolError"),
    *("HTTPClientError", "IncompleteReadError"),
}


def call_with_retries[T](request: Callable[[], T], name: str) -> T:
    """Return `request()`, repeating it after transient errors. `name` identifies its target in the log."""
    attempt_numbers = count(1)
    while True:
        try:
            return request()
        except LedomError:
            raise
        except Exception as error:
            if (delay := schedule_retry(error, next(attempt_numbers), name)) is None:
                raise
        time.sleep(delay)


def schedule_retry(error: Exception, attempt: int, name: str) -> float | None:
    """Log and return the seconds to wait after `error` ended attempt number `attempt`, or return None to give up."""
    status, requested_delay = _find_response(error)[0], get_requested_delay(error)
    max_attempts = _MAX_RATE_LIMITED_ATTEMPTS if status == 429 else _MAX_ATTEMPTS
    if attempt >= max_attempts or requested_delay > _MAX_REQUESTED_DELAY_SECONDS or not _is_transient(error):
        return None
    backoff = min(BASE_DELAY_SECONDS * 2 ** (attempt - 1), _MAX_BACKOFF_SECONDS)
    delay = (requested_delay or backoff) + random.uniform(0, BASE_DELAY_SECONDS)  # jitter desynchronizes workers
    cause = f"HTTP {status}" if status >= 400 else type(error).__name__
    log.warning(f"{name}: {cause}; attempt {attempt + 1} of {max_attempts} in {delay:.1f} s")
    return delay


def get_requested_delay(error: BaseException) -> float:
    """Return the seconds that the server's `Retry-After` or exhausted `RateLimit` header asks for, or 0."""
    headers = {name.lower(): value for name, value in _find_response(error)[1].items()}
    delays = [int(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))]
    if (retry_after := headers.get("retry-after", "").strip()).isdecimal():
        delays.append(int(retry_after))
    elif date := parsedate_tz(retry_after):
        delays.append(mktime_tz(date) - int(time.time()))
    return max([0, *delays])


def _is_transient(error: BaseException) -> bool:
    if (status := _find_response(error)[0]) >= 400:
        return status in _TRANSIENT_STATUSES
    return any(base.__name__ in _CONNECTION_ERRORS for cause in _iterate_causes(error) for base in type(cause).__mro__)


def _find_response(error: BaseException) -> tuple[int, Mapping[str, str]]:
    """Return the status and headers of the HTTP response that caused `error`. The status is 0 if there was none."""
    for cause in _iterate_causes(error):
        response: Any = getattr(cause, "response", None)
        if isinstance(response, dict) and (metadata := response.get("ResponseMetadata")):  # botocore
            return metadata.get("HTTPStatusCode", 0), metadata.get("HTTPHeaders", {})
        if hasattr(response, "status_code"):  # httpx, requests and Azure's client
            return response.status_code, response.headers
        if isinstance(status := getattr(cause, "status", None), int):  # aiohttp
            return status, getattr(cause, "headers", None) or {}
    return 0, {}


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its causes. Clients wrap errors: fsspec reports any failed HTTP lookup as a missing file."""
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
