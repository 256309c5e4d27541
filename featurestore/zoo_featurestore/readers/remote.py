"""Files in object stores, addressed by URL and read through fsspec."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

lazy import fsspec

from zoo_featurestore.errors import UserError

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# A password, a token before an HTTP host, or a query string, as in a presigned URL. Azure's `container@account` passes.
_CREDENTIALS = re.compile(r"://[^/@]*:(?!\d+/)[^@]*@|^https?://([^/]*@|.*\?)|\?[^/]*=", re.IGNORECASE)
_BLOCK_BYTES = 4 << 20


def is_url(location: object) -> bool:
    """Return whether `location` is a URL such as `s3://bucket/key`. Raise `UserError` if it contains credentials."""
    if not isinstance(location, str) or "://" not in location:
        return False
    if _CREDENTIALS.search(location):
        raise UserError(
            "A URL must not contain credentials or a query string, because recipes and runs record it. "
            "Set credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return bool(_URL.match(location))


def resolve_location(location: str | os.PathLike[str]) -> Path | str:
    """Return a URL unchanged, and any other `location` as an absolute `Path` with `~` expanded."""
    return str(location) if is_url(location) else Path(location).expanduser().absolute()


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """Report a storage client's failure as a `UserError`. The clients' exceptions share no base class."""
    try:
        yield
    except Exception as error:
        detail = re.sub(r"\?\S+", "", str(error))  # a request URL may carry a signature
        raise UserError(
            f"{url} cannot be read ({type(error).__name__}: {detail}). Check the URL, the credentials and the endpoint."
        ) from None


@dataclass(frozen=True)
class RemotePath:
    """The part of `pathlib.Path` that finding and reading files needs, for one `key` of an fsspec `filesystem`."""

    filesystem: Any = field(compare=False)
    key: str
    listing_entry: Mapping[str, Any] | None = field(default=None, compare=False)  # saves one request per file

    def __str__(self) -> str:
        return self.filesystem.unstrip_protocol(self.key)

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.filesystem, f"{self.key}/{name}")

    @property
    def parent(self) -> RemotePath:
        """The containing directory. A bucket is its own parent."""
        return RemotePath(self.filesystem, self.key.rpartition("/")[0] or self.key)

    @property
    def parts(self) -> tuple[str, ...]:
        """The components of the key."""
        return tuple(self.key.split("/"))

    @property
    def name(self) -> str:
        """The last component of the key."""
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        """The last file extension."""
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        """All file extensions."""
        return PurePosixPath(self.name).suffixes

    def fetch_metadata(self) -> Mapping[str, Any]:
        """Return fsspec's `info` for the key, or an empty mapping if it does not exist."""
        with _translate_errors(str(self)):
            try:
                return self.listing_entry or self.filesystem.info(self.key)
            except FileNotFoundError:
                return {}

    def is_file(self) -> bool:
        """Return whether the key is an object."""
        return self.fetch_metadata().get("type") == "file"

    def is_dir(self) -> bool:
        """Return whether the key is a prefix of other keys."""
        return self.fetch_metadata().get("type") == "directory"

    def glob(self, pattern: str) -> list[RemotePath]:
        """Return the files and directories below this directory that match `pattern`."""
        with _translate_errors(str(self)):
            entries = self.filesystem.glob(f"{self.key}/{pattern}", detail=True)
        return [RemotePath(self.filesystem, key, entry) for key, entry in entries.items()]

    def list_files(self) -> list[RemotePath]:
        """Return all files in and below this directory."""
        with _translate_errors(str(self)):
            entries = self.filesystem.find(self.key, detail=True)
        return [RemotePath(self.filesystem, key, entry) for key, entry in entries.items() if not key.endswith("/")]

    def open(self, mode: str = "rb") -> IO[bytes]:
        """Open the object as a seekable binary file that is downloaded in blocks."""
        with _translate_errors(str(self)):
            return self.filesystem.open(self.key, mode, block_size=_BLOCK_BYTES)


type FilePath = Path | RemotePath


def parse_url(url: str) -> FilePath:
    """Return the path that `url` addresses. Raise `UserError` if the package for its scheme is not installed."""
    scheme, _, address = url.partition("://")
    if scheme == "file":
        return Path.from_uri(url)
    if scheme in ("s3", "s3a"):
        url = f"s3://{address}"
    try:
        filesystem, key = fsspec.url_to_fs(url)
    except ImportError as error:
        advice = "Install the extra: pip install 'clickzoo[s3]'" if url.startswith("s3:") else str(error).rstrip(".")
        raise UserError(f"{url}: the package that reads {scheme}:// URLs is not installed. {advice}.") from None
    except (ValueError, TypeError, OSError) as error:
        raise UserError(f"{url} cannot be opened: {error}") from None
    filesystem.invalidate_cache()
    return RemotePath(filesystem, key.rstrip("/"))


def get_file_size(file: FilePath) -> int:
    """Return the size of `file` in bytes."""
    return file.stat().st_size if isinstance(file, Path) else file.fetch_metadata().get("size") or 0
