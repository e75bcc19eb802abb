"""Gets an image's bytes from base64, a URL or a file, as far as the options allow."""

import base64
import os
import re
import reprlib
import time
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

MAX_BYTES = 2**25
FETCH_SECONDS = 10.0

_MAX_REDIRECTS = 5
_BASE64 = re.compile(r"[\w+/=\s-]{32,}", re.ASCII)  # A file's name has a dot, and a URL has a colon.
_HEADERS = {"user-agent": "sdjax", "accept": "image/*", "accept-encoding": "identity"}


class MediaAccess(NamedTuple):
    """The places from which images may be read."""

    domains: tuple[str, ...] = ()
    folder: str | os.PathLike[str] | None = None
    any_domain: bool = False

    def read(self, source: str | os.PathLike[str]) -> bytes:
        """Returns the bytes that a data URL or base64 holds, or that a URL or a path names."""
        if not isinstance(source, str):
            return self._read_file(os.fspath(source))
        source = source.strip()
        scheme = re.match(r"([a-zA-Z]{2,16}):", source)
        match scheme and scheme[1].lower():
            case "data":
                return _read_data_url(source)
            case "http" | "https":
                return self._fetch(source)
            case "file":
                url = urllib.parse.urlsplit(source)
                host = "" if url.netloc == "localhost" else url.netloc
                return self._read_file(urllib.parse.unquote(host + url.path))
            case None:
                return _from_base64(source.encode()) if _BASE64.fullmatch(source) else self._read_file(source)
            case other:
                raise ValueError(f"a URL of the scheme {other!r} is not supported; use data, http, https or file")

    def _read_file(self, name: str) -> bytes:
        if self.folder is None:
            raise ValueError(
                f"{reprlib.repr(name)} is no data URL, and no file is read without allowed_local_media_path "
                "(--allowed-local-media-path)"
            )
        path = Path(os.path.realpath(name))
        # This comes first, so that no error tells which files exist elsewhere.
        if not path.is_relative_to(os.path.realpath(os.path.expanduser(self.folder))):
            raise ValueError(f"{name[:200]!r} is outside allowed_local_media_path (--allowed-local-media-path)")
        if not os.path.isfile(path):  # Opening a pipe would wait for ever.
            raise ValueError(f"there is no file {name[:200]!r}")
        try:
            check_size(path.stat().st_size)
            return path.read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read {name[:200]!r}: {error.strerror}") from error

    def _fetch(self, address: str) -> bytes:
        """Returns a URL's content. Each host on the way is checked before it is contacted."""
        import httpx2

        deadline = time.monotonic() + FETCH_SECONDS
        try:
            url = httpx2.URL(address)
            for _ in range(1 + _MAX_REDIRECTS):
                self._check_host(url)
                with httpx2.stream("GET", url, headers=_HEADERS, timeout=_time_left(deadline)) as response:
                    if response.next_request is None:
                        return _content(response, deadline)
                    url = response.next_request.url
        except (httpx2.TimeoutException, TimeoutError) as error:
            raise ValueError(f"its URL did not answer within {FETCH_SECONDS:g} seconds") from error
        except (httpx2.HTTPError, httpx2.InvalidURL, OverflowError) as error:
            raise ValueError(f"its URL cannot be fetched: {error}") from error
        raise ValueError(f"its URL redirects more than {_MAX_REDIRECTS} times")

    def _check_host(self, url: Any) -> None:
        port = url.port or (443 if url.scheme == "https" else 80)
        names = {url.host, f"{url.host}:{port}"}
        if not self.any_domain and names.isdisjoint(domain.lower() for domain in self.domains):
            raise ValueError(
                f"the host {url.host[:200]!r} is not in allowed_media_domains (--allowed-media-domains); "
                "send the image as a data URL"
            )


def check_size(size: int) -> None:
    """Raises if an image's file of so many bytes is too large."""
    if size > MAX_BYTES:
        raise ValueError(f"its file is larger than the limit of {MAX_BYTES} bytes")


def _read_data_url(url: str) -> bytes:
    """Returns a data URL's bytes. Its media type is often wrong, and the bytes tell the format anyway."""
    header, comma, data = url.partition(",")
    if not comma:
        raise ValueError("its data URL has no comma; write data:image/png;base64,...")
    content = urllib.parse.unquote_to_bytes(data)
    return _from_base64(content) if header.strip().lower().endswith("base64") else content


def _from_base64(encoded: bytes) -> bytes:
    """Decodes either alphabet, with or without line breaks and padding."""
    digits = b"".join(encoded.split()).rstrip(b"=")
    check_size(len(digits) * 3 // 4)
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise ValueError(f"its base64 is not valid: {error}") from error


def _content(response: Any, deadline: float) -> bytes:
    if not response.is_success:
        raise ValueError(f"its URL answered with the status {response.status_code}")
    check_size(int(response.headers.get("content-length", 0)))
    content = bytearray()
    for chunk in response.iter_raw():
        content += chunk
        check_size(len(content))
        _time_left(deadline)
    return bytes(content)


def _time_left(deadline: float) -> float:
    """Returns the seconds until the deadline, or raises `TimeoutError` if it has passed."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return seconds
