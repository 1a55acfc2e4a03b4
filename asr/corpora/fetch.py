"""Downloading a large file over HTTP, with resume and retries."""

import ssl
from http import HTTPStatus
from pathlib import Path

import requests
import urllib3
from requests.adapters import HTTPAdapter

from asr.errors import UserError
from asr.progress import bar, warn

_TEMPORARY_STATUSES = frozenset([HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600)])
_RETRIES = 4  # a request is repeated this often if it gets no answer, or one of those statuses
_BACKOFF_SECONDS = 1.0  # the pauses between retries double, unless the server's Retry-After says how long to wait
_BREAKS_WITHOUT_PROGRESS = 3
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**20
_ADVICE = "Run again to resume, or set corpus.root to a copy on disk."


class _AnnouncedRetry(urllib3.Retry):
    """urllib3's retries, with a message before each, since a server may ask for a wait of many minutes."""

    def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
        if response is None:
            warn("the server did not answer; trying again")
        else:
            seconds = self.get_retry_after(response) or self.get_backoff_time()
            warn(f"the server answered with status {response.status}; trying again in {seconds:.0f} s")
        super().sleep(response)

    def parse_retry_after(self, retry_after: str) -> float:
        try:
            return super().parse_retry_after(retry_after)
        except urllib3.exceptions.InvalidHeader:
            return 0  # the usual pause applies


def fetch(url: str, path: Path, advice: str = _ADVICE) -> None:
    """Download `url` to `path`, resuming after the bytes that the file already holds.

    Raises `UserError` if the server refuses the address, and `OSError` if a later attempt may succeed. The
    message ends with `advice`.
    """
    path.touch()
    retry = _AnnouncedRetry(
        total=_RETRIES, status_forcelist=_TEMPORARY_STATUSES, backoff_factor=_BACKOFF_SECONDS, raise_on_status=False
    )
    with requests.Session() as session:
        for scheme in "http://", "https://":
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        # The system's certificates include those of a company's proxy, which the bundle of requests lacks.
        session.verify = ssl.get_default_verify_paths().cafile or True
        try:
            _fetch_across_breaks(session, url, path)
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            error_class = UserError if _is_wrong_address(error) else OSError
            raise error_class(f"cannot download {url} ({error}). {advice}") from None


def _is_wrong_address(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code not in _TEMPORARY_STATUSES
    return isinstance(error, requests.exceptions.InvalidURL | requests.TooManyRedirects)


def _fetch_across_breaks(session: requests.Session, url: str, path: Path) -> None:
    """Ask for the rest of the file each time that the connection breaks, for as long as that makes progress."""
    furthest = path.stat().st_size
    breaks_without_progress = 0
    while True:
        try:
            _fetch_rest(session, url, path)
            return
        except urllib3.exceptions.HTTPError as error:  # from the body, where urllib3's own retries do not reach
            size = path.stat().st_size
            if size > furthest:
                furthest = size
                breaks_without_progress = 0
            else:
                breaks_without_progress += 1
            if breaks_without_progress >= _BREAKS_WITHOUT_PROGRESS:
                raise
            warn(f"the download broke off after {size} bytes ({error}); trying again")


def _fetch_rest(session: requests.Session, url: str, path: Path) -> None:
    offset = path.stat().st_size
    headers = {"Accept-Encoding": "identity"}  # ranges and checksums refer to the bytes as they are stored
    if offset:
        headers["Range"] = f"bytes={offset}-"
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to fetch; the checksum will tell whether the file is whole
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # the server cannot resume, and sends everything
            offset = 0
        remaining = response.raw.length_remaining
        total = None if remaining is None else offset + remaining
        with (
            path.open("ab" if offset else "wb") as file,
            bar("download", total, "B", initial=offset, unit_scale=True) as progress,
        ):
            # read1 hands over bytes as they arrive, so none are lost when the connection breaks.
            while chunk := response.raw.read1(_CHUNK_BYTES):
                progress.update(file.write(chunk))
