"""An HTTP client that checks certificates, keeps each secret to its host, and can be cut off from any thread."""

import contextlib
import functools
import logging
import os
import re
import socket
import string
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit

import av
import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.structures import CaseInsensitiveDict

from yolo_dali.live.login import Credentials, Login, LoginRefused, credentials_of, without_login
from yolo_dali.live.tls import Trust
from yolo_dali.runtime.threads import start_daemon

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.05
CHUNK_BYTES = 1 << 16
MAX_REDIRECTIONS = 8  # As in FFmpeg.
HEADER_OPTIONS = {"user_agent": "User-Agent", "user-agent": "User-Agent", "referer": "Referer"}
PUBLIC_HEADERS = ("accept", "accept-language", "origin", "referer", "user-agent")  # Any other may be a secret.
URL_LOGGERS = ("urllib3.connectionpool", "urllib3.connection")
# Requests and urllib3 both respell a path, which breaks a signed link. So it passes them by, in a header of ours.
TARGET_HEADER = "yolo-dali-target"
EMPTY_PART = "\ue000"  # Stands between two slashes of a path while `urljoin` would fold them.

_asking = threading.local()


class ErrorStatus(ConnectionError):
    def __init__(self, status: int) -> None:
        super().__init__(f"Server returned {status}")
        self.status = status


class Hopeless(ConnectionError):
    """Asking again would not help."""


def is_web(url: str) -> bool:
    return url.lower().startswith(("http:", "https:"))


def joined(base: str, reference: str) -> str:
    """Joins as `urljoin` does, but keeps a double slash within a path."""
    base, reference = (re.sub("(?<=[^:]/)(?=/)", EMPTY_PART, url) for url in (base, reference))
    return urljoin(base, reference).replace(EMPTY_PART, "")


def proxy_for(url: str, options: dict[str, str]) -> str:
    """Chooses the proxy as FFmpeg does, which reads only `http_proxy` and `no_proxy`, in lower case, also for https."""
    proxy, host = options.get("http_proxy", os.environ.get("http_proxy", "")), urlsplit(url).hostname or ""
    exempt = re.findall("[^, ]+", os.environ.get("no_proxy", ""))
    is_exempt = any(name == "*" or f".{host}".endswith("." + name.lstrip("*.")) for name in exempt)
    return proxy if proxy.startswith("http://") and not is_exempt else ""


class WebClient:
    """Serves one source under FFmpeg's options. Each failure is a `ConnectionError` that does not quote the URL."""

    def __init__(self, source: str, options: dict[str, str], timeout_seconds: float, login: Login) -> None:
        self._source, self._options, self._timeout_seconds = without_login(source), options, timeout_seconds
        self._login = login
        self._logins: dict[str, Credentials] = {}  # Each key is the root URL of a server.
        self._basic_servers: set[str] = set()
        self._adapter, self._session = _Adapter(trust := Trust.of(options)), requests.Session()
        self.hang_up = self._adapter.hang_up
        self._session.mount("http://", self._adapter)
        self._session.mount("https://", self._adapter)
        self._session.trust_env = False  # It would send logins from .netrc, and bring authorities of its own.
        self._session.verify = trust.verify and (trust.ca_file or True)
        self._session.cert = (trust.cert_file, trust.key_file or trust.cert_file) if trust.cert_file else None
        self._headers = CaseInsensitiveDict({"User-Agent": "Lavf{}.{}.{}".format(*av.library_versions["libavformat"])})
        self._headers.update({header: options[key] for key, header in HEADER_OPTIONS.items() if key in options})
        self._headers.update(re.findall(r"([^:\s]+):[ \t]*([^\r\n]*)", options.get("headers", "")))
        with plain_errors():
            self._remember_login(source)
            for cookie in (*options.get("cookies", "").splitlines(), *self._headers.pop("Cookie", "").split(";")):
                self._add_cookie(cookie)

    def get(self, url: str, byte_range: str | None = None) -> requests.Response:
        """Returns a successful reply, with its body still to be read. It may block until `hang_up`."""
        with plain_errors(), _unlogged():
            # Requests would take our headers, and a digest login, along to another host.
            for _ in range(MAX_REDIRECTIONS + 1):
                if not is_web(url):
                    raise Hopeless("it refers to an address that is neither http nor https")
                self._remember_login(url)
                reply = self._ask(url := without_login(url), byte_range)
                reply.url = url
                if location := self._session.get_redirect_target(reply):
                    url = joined(url, location)
                elif reply.status_code >= 300:
                    raise ErrorStatus(reply.status_code)
                else:
                    return reply
            raise Hopeless("it redirects without end")

    def close(self) -> None:
        self._adapter.is_closed = True
        self.hang_up()
        self._session.close()

    def _ask(self, url: str, byte_range: str | None) -> requests.Response:
        server, target = urlsplit(url).netloc, _target_of(url)
        headers = self._headers_for(url) | {TARGET_HEADER: target}
        headers |= {"Range": byte_range, "Accept-Encoding": "identity"} if byte_range else {}
        proxies = {"all": proxy} if (proxy := proxy_for(url, self._options)) else {}
        ask = functools.partial(
            self._session.get, url, proxies=proxies, timeout=self._timeout_seconds, stream=True, allow_redirects=False
        )
        if not (credentials := self._login_for(url)):
            return ask(headers=headers)
        offers = ["Basic"]
        if server not in self._basic_servers and self._options.get("auth_type") != "basic":
            if (reply := ask(headers=headers)).status_code != 401:
                return reply
            offers = reply.raw.headers.getlist("WWW-Authenticate")
        if not (answer := self._login.answer(offers, credentials, "GET", target)):
            raise Hopeless("it asks for a kind of login other than Basic and Digest")
        if answer.startswith("Basic"):
            self._basic_servers.add(server)
        reply = ask(headers=headers | {"Authorization": answer.encode()})
        if reply.status_code == 401 or (reply.status_code == 403 and url == self._source):
            raise self._login.refused()
        return reply

    def _is_same_server(self, known: str, url: str) -> bool:
        return not self._session.should_strip_auth(known, url)  # type: ignore[no-untyped-call, unused-ignore]

    def _headers_for(self, url: str) -> dict[str, str]:
        is_source = self._is_same_server(self._source, url)
        return {name: value for name, value in self._headers.items() if is_source or name.lower() in PUBLIC_HEADERS}

    def _remember_login(self, url: str) -> None:
        if credentials := credentials_of(url):
            self._logins = self._logins | {urljoin(without_login(url), "/"): credentials}

    def _login_for(self, url: str) -> Credentials | None:
        return next((login for server, login in self._logins.items() if self._is_same_server(server, url)), None)

    def _add_cookie(self, line: str) -> None:
        """Adds a cookie from FFmpeg's options. One that names no domain is for the source's host."""
        (name, _, value), *rest = (field.strip().partition("=") for field in line.split(";"))
        attributes = {key.lower(): setting for key, _, setting in rest}
        domain = re.sub(r":\d+$", "", attributes.get("domain", "")) or urlsplit(self._source).hostname or ""
        domain = f"[{domain}]" if ":" in domain else domain
        domain += "" if "." in domain else ".local"  # Python's cookie jar spells a host without a dot so.
        if name:
            self._session.cookies.set(name, value, domain=domain, path=attributes.get("path", "/"))


def body_of(reply: requests.Response) -> Iterator[bytes]:
    """Decompresses the reply's body, and yields each piece as it arrives."""
    with plain_errors():
        while chunk := reply.raw.read1(CHUNK_BYTES, decode_content=True):
            yield chunk


def in_time(hang_up: Callable[[], None], work: Callable[[], T], seconds: float, wants_out: Callable[[], bool]) -> T:
    """Does the work on a thread that nobody has to wait for, not even the exit. `hang_up` makes the work end."""
    deadline = time.monotonic() + seconds
    thread, outcome = start_daemon("web request", work)
    while not wait([outcome], POLL_SECONDS).done:
        if wants_out() or time.monotonic() > deadline:
            hang_up()
            thread.join(POLL_SECONDS)
            raise Hopeless(f"no answer within {seconds:g} s")
    thread.join()
    return outcome.result()


def shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError, TypeError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # The TLS socket's own method is not thread-safe.


class _Adapter(HTTPAdapter):
    """Keeps hold of its sockets to cut them off, because their own timeout starts anew with each byte."""

    def __init__(self, trust: Trust) -> None:
        super().__init__()
        self.is_closed, self._trust = False, trust
        self._sockets: list[weakref.ref[socket.socket]] = []
        self._lock = threading.Lock()

    def hang_up(self) -> None:
        """Ends the requests that other threads are waiting in."""
        with self._lock:
            sockets, self._sockets = [each() for each in self._sockets], []
        for each in filter(None, sockets):
            shut_down(each)

    def get_connection_with_tls_context(self, *arguments: Any, **settings: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **settings)
        if "ConnectionCls" not in vars(pool):
            pool.ConnectionCls = _reporting(pool.ConnectionCls, weakref.proxy(self))
            if pool.scheme == "https" and not self._trust.verify:
                pool.conn_kw["ssl_context"] = self._trust.context()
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
            self.is_verified = True  # A user who has turned the check off needs no warning at each request.
            adapter.keep(self.sock)

        def request(self, method: str, url: str, body: Any = None, headers: Any = None, **settings: Any) -> None:
            headers = dict(headers)
            server = "" if url.startswith("/") else "{}://{}".format(*urlsplit(url))  # A proxy is told the server too.
            super().request(method, server + headers.pop(TARGET_HEADER), body, headers, **settings)

    return Reporting


def _target_of(url: str) -> str:
    """Returns the path and the query as written, and quotes only the characters that no request can hold."""
    target = re.sub(r"^\w+://[^/?#]*/?|#.*", "", url, flags=re.DOTALL)
    return "/" + quote(target, safe=string.punctuation)


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """Keeps urllib3 from logging our URLs' tokens. The filter stays, since a removal makes other threads skip one."""
    for name in URL_LOGGERS:
        logging.getLogger(name).addFilter(_is_from_elsewhere)
    _asking.is_ours = True
    try:
        yield
    finally:
        _asking.is_ours = False


def _is_from_elsewhere(record: logging.LogRecord) -> bool:
    return not getattr(_asking, "is_ours", False)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turns each failure into a `ConnectionError` with only its cause, as the libraries' texts quote the address."""
    try:
        yield
    except (ErrorStatus, Hopeless, LoginRefused):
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
