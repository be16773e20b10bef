"""Answers a server's request for a login, and keeps a refused one from being sent again and again."""

import base64
import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote
from urllib.request import parse_http_list, parse_keqv_list

MAX_REFUSALS, LOCKOUT_SECONDS = 3, 900.0  # Cameras lock an address out after a handful of wrong passwords.
HASHES = {"MD5": "md5", "SHA-256": "sha256", "SHA-512-256": "sha512_256"}
CHALLENGE = re.compile(r'(?:^|,)\s*(basic|digest)\b((?:"[^"]*"|(?!,\s*[\w-]+ +[\w-]+=).)*)', re.IGNORECASE)

Credentials = tuple[str, str]  # A user and a password, as a URL spells them.


class LoginRefused(ConnectionError):
    def __init__(self) -> None:
        super().__init__("its login was refused; check the user and the password")


@dataclass
class Login:
    """What one camera has made of its login, over all connections."""

    refusals: int = 0  # They are counted from the camera's last frame.
    needs_sha: bool = False  # The FFmpeg of OpenCV, and of PyAV 18, knows only MD5.

    @property
    def suits_ffmpeg(self) -> bool:
        """After a refusal, our own client has to find out whether the password or FFmpeg is at fault."""
        return not (self.refusals or self.needs_sha)

    def refused(self) -> LoginRefused:
        self.refusals += 1
        return LoginRefused()

    def answer(self, offers: Iterable[str], credentials: Credentials, method: str, target: str, count: int = 1) -> str:
        """Returns the Authorization header for these WWW-Authenticate headers, or nothing if no scheme is known.

        `count` is how often this challenge has been answered, from 1.
        """
        if self.refusals >= MAX_REFUSALS:
            raise LoginRefused
        challenges = [(scheme.lower(), text) for offer in offers for scheme, text in CHALLENGE.findall(offer)]
        digests = [_fields(text) for scheme, text in challenges if scheme == "digest"]
        self.needs_sha |= any(_hash_name(fields) != "md5" for fields in digests)
        user, password = map(unquote, credentials)
        if fields := next(filter(_hash_name, digests), None):
            return _digest(fields, user, password, method, target, count)
        if "basic" in dict(challenges):
            return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
        return ""


def without_login(url: str) -> str:
    return re.sub(r"^(\w+://)[^/?#]*@", r"\1", url)


def credentials_of(url: str) -> Credentials | None:
    found = re.match(r"\w+://([^/?#:]*):?([^/?#]*)@", url)
    return (found[1], found[2]) if found else None


def _fields(challenge: str) -> dict[str, str]:
    pairs = [pair for pair in parse_http_list(challenge) if re.match(".+?=.", pair)]
    return {name.strip().lower(): value for name, value in parse_keqv_list(pairs).items()}


def _hash_name(fields: dict[str, str]) -> str:
    return HASHES.get(fields.get("algorithm", "MD5").upper().removesuffix("-SESS"), "")


def _digest(fields: dict[str, str], user: str, password: str, method: str, target: str, count: int) -> str:
    """Answers a Digest challenge by RFC 7616. Requests does that only for HTTP, and mixes up several challenges."""

    def hashed(*parts: str) -> str:
        return hashlib.new(_hash_name(fields), ":".join(parts).encode()).hexdigest()

    realm, nonce, own_nonce = fields.get("realm", ""), fields.get("nonce", ""), secrets.token_hex(8)
    secret, proof = hashed(user, realm, password), []
    quoted, bare = {"username": user, "realm": realm, "nonce": nonce, "uri": target}, {}
    if "algorithm" in fields:
        bare["algorithm"] = fields["algorithm"]
    if fields.get("algorithm", "").upper().endswith("-SESS"):
        secret, quoted["cnonce"] = hashed(secret, nonce, own_nonce), own_nonce
    if "qop" in fields:
        proof = bare["nc"], quoted["cnonce"], bare["qop"] = [f"{count:08x}", own_nonce, "auth"]
    if "opaque" in fields:
        quoted["opaque"] = fields["opaque"]
    quoted["response"] = hashed(secret, nonce, *proof, hashed(method, target))
    parts = [*(f'{name}="{value}"' for name, value in quoted.items()), *map("=".join, bare.items())]
    return "Digest " + ", ".join(parts)
