"""An HTTP client that checks certificates, keeps each secret to its host, and can be cut off from any thread."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import av
import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase, HTTPBasicAuth, HTTPDigestAuth
from requests.structures import CaseInsensitiveDict

from yolo_dali.live.tls import Trust

CHUNK_BYTES = 1 << 16
MAX_REDIRECTIONS = 8  # As in FFmpeg.
HEADER_OPTIONS = {"user_agent": "User-Agent", "user-agent": "User-Agent", "referer": "Referer"}
PUBLIC_HEADERS = ("accept", "accept-language", "origin", "referer", "user-agent")  # Any other may be a secret.
URL_LOGGERS = ("urllib3.connectionpool", "urllib3.connection")


class Refused(ConnectionError):
    def __init__(self, status: int) -> None:
        super().__init__(f"Server returned {status}")
        self.status = status


class Hopeless(ConnectionError):
    """Asking again would not help."""


def is_web(url: str) -> bool:
    return url.lower().startswith(("http:", "https:"))


def without_login(url: str) -> str:
    return re.sub(r"^(\w+://)[^/?#]*@", r"\1", url)


class WebClient:
    """Serves one source under FFmpeg's options. Each failure is a `ConnectionError` that does not quote the URL."""

    def __init__(self, source: str, options: dict[str, str], timeout_seconds: float) -> None:
        self._source, self._options, self._timeout_seconds = without_login(source), options, timeout_seconds
        self._logins: dict[str, tuple[str, str]] = {}  # By a URL of the server that they are for.
        self._basic_servers: set[str] = set()
        self._adapter, self._session, trust = _Adapter(), requests.Session(), Trust.of(options)
        self._session.mount("http://", self._adapter)
        self._session.mount("https://", self._adapter)
        self._session.trust_env = False  # It would send logins from .netrc, and bring authorities of its own.
        self._session.verify = trust.verify and (trust.ca_file or True)
        self._session.cert = (trust.cert_file, trust.key_file or trust.cert_file) if trust.cert_file else None
        self._headers = CaseInsensitiveDict({"User-Agent": "Lavf{}.{}.{}".format(*av.library_versions["libavformat"])})
        self._headers.update({header: options[key] for key, header in HEADER_OPTIONS.items() if key in options})
        self._headers.update(re.findall(r"([^:\s]+):[ \t]*([^\r\n]*)", options.get("headers", "")))
        with _plain_errors():
            self._remember_login(source)
            for cookie in (*options.get("cookies", "").splitlines(), *self._headers.pop("Cookie", "").split(";")):
                self._add_cookie(cookie)

    def get(self, url: str, byte_range: str | None = None) -> requests.Response:
        """Returns a successful reply, with its body still to be read. It may block until `hang_up`."""
        with _plain_errors(), _unlogged():
            # Requests would take our headers, and a digest login, along to another host.
            for _ in range(MAX_REDIRECTIONS + 1):
                if not is_web(url):
                    raise Hopeless("it points outside the web")
                self._remember_login(url)
                reply = self._ask(without_login(url), byte_range)
                if location := self._session.get_redirect_target(reply):
                    url = urljoin(reply.url, location)
                elif reply.status_code >= 300:
                    raise Refused(reply.status_code)
                else:
                    return reply
            raise Hopeless("it redirects without end")

    def for_ffmpeg(self, url: str) -> tuple[str, dict[str, str]]:
        """The URL and options with which FFmpeg sends there what this client would."""
        request = self._session.prepare_request(requests.Request("GET", url))
        headers = self._headers_for(url) | (
            {"Cookie": str(cookie)} if (cookie := request.headers.get("Cookie")) else {}
        )
        options = {key: value for key, value in self._options.items() if key != "cookies"}
        options["headers"] = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        login = self._login_for(url)
        return url.replace("://", "://{}:{}@".format(*login), 1) if login else url, options

    def hang_up(self) -> None:
        """Ends the requests that other threads are waiting in."""
        self._adapter.hang_up()

    def close(self) -> None:
        self._adapter.is_closed = True
        self.hang_up()
        self._session.close()

    def _ask(self, url: str, byte_range: str | None) -> requests.Response:
        proxy, server = self._options.get("http_proxy"), urlsplit(url).netloc
        ask = functools.partial(
            self._session.get,
            url,
            headers=self._headers_for(url)
            | ({"Range": byte_range, "Accept-Encoding": "identity"} if byte_range else {}),
            proxies={"all": proxy} if proxy else requests.utils.get_environ_proxies(url),
            timeout=self._timeout_seconds,
            stream=True,
            allow_redirects=False,
        )
        if not (login := self._login_for(url)):
            return ask()
        user, password = map(unquote, login)
        basic = HTTPBasicAuth(user.encode(), password.encode())
        is_basic = server in self._basic_servers or self._options.get("auth_type") == "basic"
        auth: AuthBase = basic if is_basic else HTTPDigestAuth(user, password)  # This one waits to be asked.
        reply = ask(auth=auth)
        if reply.status_code == 401 and not is_basic and "basic" in reply.headers.get("WWW-Authenticate", "").lower():
            self._basic_servers.add(server)
            return ask(auth=basic)
        return reply

    def _is_same_server(self, known: str, url: str) -> bool:
        return not self._session.should_strip_auth(known, url)  # type: ignore[no-untyped-call, unused-ignore]

    def _headers_for(self, url: str) -> dict[str, str]:
        is_source = self._is_same_server(self._source, url)
        return {name: value for name, value in self._headers.items() if is_source or name.lower() in PUBLIC_HEADERS}

    def _remember_login(self, url: str) -> None:
        if (parts := urlsplit(url)).username is not None:
            self._logins = self._logins | {urljoin(without_login(url), "/"): (parts.username, parts.password or "")}

    def _login_for(self, url: str) -> tuple[str, str] | None:
        return next((login for server, login in self._logins.items() if self._is_same_server(server, url)), None)

    def _add_cookie(self, line: str) -> None:
        """One that names no domain is for the source's host."""
        (name, _, value), *rest = (field.strip().partition("=") for field in line.split(";"))
        attributes = {key.lower(): setting for key, _, setting in rest}
        domain = re.sub(r":\d+$", "", attributes.get("domain", "")) or urlsplit(self._source).hostname or ""
        domain = f"[{domain}]" if ":" in domain else domain
        domain += "" if "." in domain else ".local"  # As Python's cookie jar spells such hosts.
        if name:
            self._session.cookies.set(name, value, domain=domain, path=attributes.get("path", "/"))


def body_of(reply: requests.Response) -> Iterator[bytes]:
    """Unpacks it, and yields each piece as it arrives."""
    with _plain_errors():
        while chunk := reply.raw.read1(CHUNK_BYTES, decode_content=True):
            yield chunk


class _Adapter(HTTPAdapter):
    """Keeps hold of its sockets, as a timeout starts anew with each byte."""

    def __init__(self) -> None:
        super().__init__()
        self.is_closed = False
        self._sockets: list[weakref.ref[socket.socket]] = []
        self._lock = threading.Lock()

    def hang_up(self) -> None:
        with self._lock:
            sockets, self._sockets = [each() for each in self._sockets], []
        for each in filter(None, sockets):
            with contextlib.suppress(OSError, TypeError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)  # The TLS socket's own method is not thread-safe.

    def get_connection_with_tls_context(self, *arguments: Any, **settings: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **settings)
        if "ConnectionCls" not in vars(pool):
            pool.ConnectionCls = _reporting(pool.ConnectionCls, weakref.proxy(self))
        return pool

    def build_response(self, *arguments: Any, **settings: Any) -> requests.Response:
        reply = super().build_response(*arguments, **settings)
        if reply.status_code >= 300:
            reply.close()  # Requests would read the body of a redirection or a challenge, however long.
        return reply

    def keep(self, connected: socket.socket) -> None:
        with self._lock:
            self._sockets = [*(each for each in self._sockets if each()), weakref.ref(connected)]
        if self.is_closed:
            self.hang_up()


def _reporting(connection_class: Any, adapter: _Adapter) -> type:
    class Reporting(connection_class):  # type: ignore[misc]
        def connect(self) -> None:
            super().connect()
            self.is_verified = True  # Or else the user has opted out, and needs no warning at each request.
            adapter.keep(self.sock)

    return Reporting


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """The client logs each URL, with the tokens in it."""
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, URL_LOGGERS):
            logger.addFilter(is_from_elsewhere)
            stack.callback(logger.removeFilter, is_from_elsewhere)
        yield


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (Refused, Hopeless):
        raise
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        root: BaseException = error
        while cause := root.__cause__ or root.__context__:
            root = cause
        if isinstance(error, requests.exceptions.SSLError) and "certificate" in str(error).lower():
            raise Hopeless("its certificate is not trusted") from None
        if isinstance(error, urllib3.exceptions.ProtocolError):
            raise ConnectionError("a download stopped short") from None
        if type(error) is OSError and "TLS" in str(error):
            raise Hopeless("a certificate file cannot be read") from None
        raise ConnectionError(getattr(root, "strerror", None) or type(root).__name__) from None
