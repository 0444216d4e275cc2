"""Download files into Detectron2's cache, with timeouts and resumable retries."""

import hashlib
import logging
import ssl
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self
from urllib.parse import urlsplit

import httpx
from detectron2.utils.file_io import Detectron2Handler, PathManager
from iopath.common.file_io import file_lock, g_pathmgr, get_cache_dir
from tqdm import tqdm

from align_det.checkpoint.safe_load import CorruptFileError
from align_det.errors import get_first_line
from align_det.utils.file_io import atomic_write

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30.0  # for a connection, and for each read
RETRY_DELAYS_SECONDS = (0.5, 1.0, 4.0)  # between consecutive requests that make no progress
_TRANSIENT_STATUS_CODES = {408, 429, 500, 502, 503, 504}

g_pathmgr.set_logging(False)  # this PathManager creates the cache directory, and iopath's telemetry is broken


@dataclass(frozen=True)
class Digest:
    algorithm: str  # a hashlib name
    prefix: str  # the leading hexadecimal digits

    def verify(self, file: Path) -> None:
        with file.open("rb") as stream:
            actual = hashlib.file_digest(stream, self.algorithm).hexdigest()[: len(self.prefix)]
        if actual != self.prefix:
            raise CorruptFileError(file, f"its {self.algorithm} hash starts with {actual} instead of {self.prefix}")


@dataclass(frozen=True)
class Download:
    url: str
    file_name: str  # in the cache, and on the progress bar
    digest: Digest | None = None

    @classmethod
    def from_url(cls, url: str) -> Self:
        return cls(url, PurePosixPath(urlsplit(url).path).name[-100:] or "weights")

    @property
    def cache_path(self) -> Path:
        # Hash the whole URL: iopath's cache key is only the URL's path, so files of different hosts would collide.
        return Path(get_cache_dir(), hashlib.sha256(self.url.encode()).hexdigest()[:16], self.file_name)

    def fetch(self) -> Path:
        """Download the file unless it is cached, and return its path. A cached file is verified too."""
        file = self.cache_path
        download_file(self.url, file)
        if self.digest:
            self.digest.verify(file)
        return file


def download_file(url: str, file: Path) -> None:
    """Download `url` to `file` unless that exists. Concurrent processes wait on a lock for the first one.

    Raises:
        ConnectionError: the server refused the request, or the retries made no progress.
    """
    if file.is_file():
        return
    try:
        with file_lock(str(file)):
            if not file.is_file():
                with atomic_write(file) as stream, tqdm(desc=file.name, unit="B", unit_scale=True) as progress:
                    _ResumableTransfer(url, stream, progress).run()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ConnectionError(get_first_line(error)) from error


@dataclass
class _ResumableTransfer:
    """Write a URL's content to `stream`, and resume after a transient error with a range request (RFC 9110, 14)."""

    url: str
    stream: BinaryIO
    progress: tqdm
    validator: str | None = None  # for If-Range, so that two versions of a file are never concatenated

    def run(self) -> None:
        # Only a new maximum offset resets the retries, so they end even if the server ignores Range.
        max_offset, delays = 0, iter(RETRY_DELAYS_SECONDS)
        while True:
            try:
                return self._request_remainder()
            except httpx.HTTPError as error:
                if self.stream.tell() > max_offset:
                    max_offset, delays = self.stream.tell(), iter(RETRY_DELAYS_SECONDS)
                if not _is_transient(error) or (delay := next(delays, None)) is None:
                    raise
                logger.warning("Retrying the download at byte %d: %s", self.stream.tell(), get_first_line(error))
                time.sleep(delay)

    def _request_remainder(self) -> None:
        offset, headers = self.stream.tell(), {"Accept-Encoding": "identity"}
        if offset:
            headers |= {"Range": f"bytes={offset}-"} | ({"If-Range": self.validator} if self.validator else {})
        ssl_context = ssl.create_default_context()  # the system trust store, which may have an organization's own CA
        with httpx.stream(
            "GET", self.url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True, verify=ssl_context
        ) as response:
            if not response.is_success:
                message = f"HTTP {response.status_code} {response.reason_phrase}"
                raise httpx.HTTPStatusError(message, request=response.request, response=response)
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                self._restart(response.headers)
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                self._restart(response.headers)
                raise httpx.RemoteProtocolError(f"the Content-Range does not start at byte {offset}")
            for chunk in response.iter_raw():
                self.progress.update(self.stream.write(chunk))
        if self.stream.tell() < (self.progress.total or 0):
            raise httpx.RemoteProtocolError(f"received {self.stream.tell()} of {self.progress.total} bytes")

    def _restart(self, headers: httpx.Headers) -> None:
        self.stream.seek(0)
        self.stream.truncate()
        self.progress.reset(total=int(headers.get("Content-Length", 0)))
        etag = headers.get("ETag", "")
        self.validator = etag if etag.startswith('"') else headers.get("Last-Modified")  # If-Range takes no weak ETag


def _is_transient(error: httpx.HTTPError) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _TRANSIENT_STATUS_CODES
    return isinstance(error, httpx.TimeoutException | httpx.NetworkError | httpx.RemoteProtocolError)


class _Detectron2DownloadHandler(Detectron2Handler):
    """Resolve "detectron2://PATH" to the same cache file as iopath, whose own downloader has no timeout."""

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        url = self.S3_DETECTRON2_PREFIX + path.removeprefix(self.PREFIX)
        file = Path(get_cache_dir(kwargs.get("cache_dir")), urlsplit(url).path.lstrip("/"))
        download_file(url, file)
        return str(file)


PathManager.register_handler(_Detectron2DownloadHandler(), allow_override=True)
