"""Fetches one remote file through fsspec, trying again after failures that may pass."""

import errno
import functools
import itertools
import logging
import os
import random
import re
import ssl
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import msgspec

from vlfast.console import say
from vlfast.data.files.documents import file_sha256
from vlfast.data.files.limits import ALLOWANCE
from vlfast.data.remote.address import EXTRAS, Address
from vlfast.errors import InputError
from vlfast.extras import needs_extra

T = TypeVar("T")

PAUSES = (0.5, 1, 2, 4, 8, 16, 32, 60, 60, 60, 60)  # seconds, at most, before each further try
SILENT_SECONDS = 60.0  # after which an HTTP connection counts as dropped
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
ANONYMOUS: dict[str, dict[str, Any]] = {"s3": {"anon": True}, "gs": {"token": "anon"}}
DENIALS = 400, 401, 403  # S3 answers 400 to an expired token

logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # it logs a denial as a traceback


class _Damaged(Exception):
    """What arrived is not what was expected. Its message holds nothing from the address."""


class _SizeLimit(fsspec.Callback):  # type: ignore[misc]
    """Keeps a download within the room that the cache has reserved for it."""

    def __init__(self, limit: int | None, why: str = "that its manifest says") -> None:
        super().__init__()
        self.limit, self._why = limit, why

    def call(self, *_: object, **__: object) -> None:
        if self.limit is not None and max(self.value, self.size or 0) > self.limit:
            raise _Damaged(f"it has more than the {self.limit:,} bytes {self._why}")


def fetch_json(address: Address) -> bytes | None:
    """None only if the server says that there is no such file."""

    def attempt(files: Any) -> bytes | None:
        try:  # not `exists`, which answers False to any failure
            content = _content(files, address)
        except FileNotFoundError:
            return None
        try:  # without a Content-Length, nothing else shows that a body was cut
            msgspec.json.decode(content.decode("utf-8-sig"))
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise _Damaged("it is not complete JSON") from None
        except RecursionError:  # which its reader will explain
            pass
        return content

    return _retried(address, attempt)


def _content(files: Any, address: Address) -> bytes:
    if not address.is_http:
        return bytes(files.cat_file(address.secret_url))
    with tempfile.NamedTemporaryFile() as file:  # the client unpacks gzip, to any size
        limit = _SizeLimit(ALLOWANCE, "that a manifest may take")
        files.get_file(address.secret_url, file.name, callback=limit)
        return file.read()


def download(address: Address, sha256: str, size: int | None, path: Path) -> None:
    def attempt(files: Any) -> None:
        files.get_file(address.secret_url, str(path), callback=_SizeLimit(size))
        if size is not None and (found := path.stat().st_size) != size:
            raise _Damaged(f"it has {found:,} bytes, but its manifest says {size:,}")
        if file_sha256(path) != sha256:
            raise _Damaged("its SHA-256 is not the one in its manifest")

    _retried(address, attempt)


def _filesystem(address: Address, **options: Any) -> Any:
    with needs_extra(EXTRAS[address.protocol], f"Reading {address}"):
        options = _http_options(SILENT_SECONDS) if address.is_http else options
        return fsspec.filesystem(address.protocol, **options)


@functools.cache
def _http_options(seconds: float) -> dict[str, Any]:
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)
    # A signature covers an address's exact bytes, also those of a redirect's.
    client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
    return {"encoded": True, "client_kwargs": client}


def _retried(address: Address, attempt: Callable[[Any], T]) -> T:
    """`attempt` takes a file system. A bucket that denies the user may be open to everyone."""
    files = _filesystem(address)
    for tries in itertools.count(1):
        try:
            try:
                return attempt(files)
            except Exception as error:
                if address.is_http or not _is_denial(error):
                    raise
            return attempt(_filesystem(address, **ANONYMOUS[address.protocol]))
        except Exception as error:  # each protocol's client has classes of its own
            cause, remedy = _diagnose(error, address)
        if remedy or tries > len(PAUSES):
            break
        pause = PAUSES[tries - 1] * random.uniform(0.5, 1)  # so that nodes do not return together
        say(f"{address}: {cause}. Trying again in {pause:.1f} s.")
        time.sleep(pause)
    if not remedy:
        cause += f", after {tries} tries"
        remedy = "Check the connection and the server's copy, then repeat the command."
    raise InputError(f"Cannot fetch {address}: {cause}. {remedy}")


def _status(error: Exception) -> int:
    """The HTTP status, as aiohttp, gcsfs or botocore under s3fs gives it, or 0."""
    response = getattr(error.__cause__, "response", None)
    of_s3 = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else of_s3.get("HTTPStatusCode", 0)


def _is_denial(error: Exception) -> bool:
    return bool(
        _status(error) in DENIALS
        or isinstance(error, PermissionError)
        # botocore's, when it finds no credentials that it can use
        or re.search("Credential|Token|ProfileNotFound", type(error).__name__)
        # gcsfs's for 403 and 400, which have no class of their own
        or str(error).startswith(("Forbidden", "Bad Request", "Bucket is requester pays"))
    )


def _diagnose(error: Exception, address: Address) -> tuple[str, str | None]:
    """The cause, and the remedy if waiting is none. A client's own words may quote secrets."""
    access = "Check the address and its credentials, which a run folder does not keep."
    if address.is_presigned:
        access = (
            "A presigned address is valid for one file, and a data set has many. Give its s3:// or "
            "gs:// address, with credentials in the environment."
        )
    status, number = _status(error), getattr(error, "errno", None)
    if isinstance(error, _Damaged):
        return str(error), None
    if isinstance(error, FileNotFoundError):
        return "there is no such file", "Copy the split to the server again."
    if status >= 400:
        return f"HTTP status {status}", None if status >= 500 or status in (408, 429) else access
    if _is_denial(error):
        return "access is denied", access
    if isinstance(error, ssl.SSLCertVerificationError):
        return "the server's certificate is not trusted", "Name its authority in SSL_CERT_FILE."
    if number in DISK_ERRORS:
        return os.strerror(number), "Lower --cache-gib, or choose another --cache-dir."
    return type(error).__name__, None
