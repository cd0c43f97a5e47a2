"""Where a data set lies: in a folder, or at an address."""

import re
from pathlib import Path
from urllib.parse import SplitResult, quote, urlsplit

from vlfast.credentials import FIELD, QUERY, may_hold_credentials, starts_here
from vlfast.errors import InputError

EXTRAS = {"http": "http", "https": "http", "s3": "s3", "gs": "gcs"}  # that each protocol needs
CACHE_GIB = 20.0
NOT_A_FOLDER = re.compile(r"\s*(pipe:|[a-z][\w+.-]*(://|::)|(https?|s3|gs):/)", re.IGNORECASE)
# The queries of S3's and GCS's presigned addresses, in both of their versions.
PRESIGNED = re.compile(r"(^|&)(X-(Amz|Goog)-Signature|AWSAccessKeyId|GoogleAccessId)=", re.I)


class Address:
    """A remote file or folder, with the cache that it is read through.

    It prints without its user, password and query. Only `secret_url` has them.
    """

    def __init__(self, parts: SplitResult, cache_dir: Path | None, cache_gib: float) -> None:
        self._parts, self.cache_dir, self.cache_gib = parts, cache_dir, cache_gib
        self.protocol, self.name = parts.scheme, parts.path.rpartition("/")[2]
        self.is_http = EXTRAS[self.protocol] == "http"
        self.is_presigned = bool(PRESIGNED.search(parts.query))

    @property
    def secret_url(self) -> str:
        if not self.is_http:
            return self._parts.geturl()
        # What is already escaped stays as it is, since a signature covers the exact bytes.
        path, query = (quote(part, "%/?:@!$&'()*+,;=") for part in self._parts[2:4])
        return self._parts._replace(path=path, query=query).geturl()

    def __truediv__(self, name: str) -> "Address":
        parts = self._parts._replace(path=f"{self._parts.path}/{name}")
        return Address(parts, self.cache_dir, self.cache_gib)

    def __repr__(self) -> str:
        return f"{self.protocol}://{self._parts.netloc.rpartition('@')[2]}{self._parts.path}"


Location = Path | Address


def locate(
    data: Location | str, cache_dir: Path | None = None, cache_gib: float = CACHE_GIB
) -> Location:
    """No message repeats `data`: the secrets of a malformed address cannot be told apart."""
    if isinstance(data, Address):
        return Address(data._parts, cache_dir, cache_gib)
    if not NOT_A_FOLDER.match(text := str(data)):
        if may_hold_credentials(text) or (re.search("[@?#]", text) and not starts_here(text)):
            raise InputError(
                "--data is neither a folder nor an address, and is not shown as it may hold "
                "credentials. An address starts with http://, https://, s3:// or gs://."
            )
        return Path(data)
    if isinstance(data, Path):
        raise InputError("The data's address is a Path, which drops a slash. Pass it as a str.")
    try:
        parts = urlsplit(data.strip())
        valid = parts.scheme in EXTRAS and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "::" in parts.path:
        raise InputError(
            "--data takes a folder, or one address that starts with http://, https://, s3:// or "
            "gs:// and a host. Chained and pipe: addresses are not read. In a password, write "
            "/ ? # as %2F %3F %23."
        )
    address = Address(parts._replace(path=parts.path.rstrip("/")), cache_dir, cache_gib)
    shows_query = re.search(f"{FIELD}|{QUERY}", str(address), re.IGNORECASE)
    if parts.fragment or shows_query or (address.is_http and "@" in parts.path + parts.query):
        raise InputError(
            "The address in --data is ambiguous. Begin a query with ?. Write # as %23, @ after "
            "the host as %40, and / ? in a password as %2F %3F."
        )
    if not address.is_http and (parts.query or "@" in parts.netloc + parts.path):
        raise InputError(
            f"A {parts.scheme}:// address takes no credentials or query. Give credentials as the "
            "provider's own tools take them, in the environment or their configuration files."
        )
    return address
