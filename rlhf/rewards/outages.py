"""This tells a service that is down from one that a completion may have broken.

A server that never saw the completion, or says that it is busy, cannot have been broken by it. One that hung up, was
slow to answer or answered 500 may have been. Clients are recognised by their exceptions' names, so none is imported.
"""

import errno
import re
import socket
import ssl
import traceback
from contextlib import suppress
from typing import Any
from urllib.error import HTTPError, URLError

BUSY_STATUSES = (402, 408, 429, 502, 503, 504, *range(520, 530))
NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL)
NEVER_CONNECTED = {
    *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError"),  # httpx and requests
    *("ConnectTimeoutError", "NewConnectionError", "EndpointConnectionError"),  # urllib3 and botocore
    *("ClientConnectorError", "ConnectionTimeoutError"),  # aiohttp
}
# requests and openai raise these for a hang-up too, so the exception that they wrap decides.
ANY_LOST_CONNECTION = ("ConnectionError", "APIConnectionError")
MAX_DEPTH = 12  # clients wrap the socket's error in several of their own


def is_outage(error: BaseException, depth: int = 0) -> bool:
    if depth > MAX_DEPTH:
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(is_outage(member, depth + 1) for member in error.exceptions)
    with suppress(Exception):  # an attribute of a third party's exception may itself raise
        if _never_connected(error) or _says_busy(error):
            return True
    if (inner := _wrapped_exception(error)) is not None:
        return is_outage(inner, depth + 1)
    return type(error).__name__ in ANY_LOST_CONNECTION


def _wrapped_exception(error: BaseException) -> BaseException | None:
    candidates = (error.__cause__, vars(error).get("reason"), *error.args, error.__context__)
    return next((inner for inner in candidates if isinstance(inner, BaseException)), None)


def _class_names(error: BaseException) -> set[str]:
    return {base.__name__ for base in type(error).__mro__}


def _never_connected(error: BaseException) -> bool:
    if type(error) is ConnectionError or NEVER_CONNECTED & _class_names(error):
        return True
    if isinstance(error, ConnectionRefusedError | socket.gaierror | ssl.SSLCertVerificationError):
        return True
    if isinstance(error, URLError):  # urllib wraps a time-out only while it sends the request
        return isinstance(error.reason, TimeoutError)
    if isinstance(error, TimeoutError):
        return any(frame.f_code.co_name == "create_connection" for frame, _ in traceback.walk_tb(error.__traceback__))
    if isinstance(error, RuntimeError):  # an async client whose own loop is held by a blocking call
        return bool(re.search("(bound|attached) to a different (event )?loop", str(error)))
    return isinstance(error, OSError) and error.errno in NO_ROUTE


def _says_busy(error: Any) -> bool:
    names = _class_names(error)
    if "RpcError" in names:  # gRPC
        return error.code().name == "UNAVAILABLE"
    if "ResponseError" in names and (retried := re.fullmatch(r"too many (\d+) error responses", str(error))):  # urllib3
        return int(retried[1]) in BUSY_STATUSES
    if isinstance(error, HTTPError):
        return error.code in BUSY_STATUSES
    holders = (error, getattr(error, "response", None))
    return any(getattr(holder, name, None) in BUSY_STATUSES for holder in holders for name in ("status_code", "status"))
