"""Shows an address without its secrets."""

import re
from urllib.parse import unquote

# Any other parameter may be a secret, whatever its name.
HARMLESS_KEYS = frozenset(
    "action cam camera ch channel codec fps profile resolution stream subtype v videocodec".split()  # noqa: SIM905
)
LOGIN_KEYS = frozenset(("user", "username", "usr", "password", "passwd", "pass", "pwd", "token", "key"))
SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
NUMERIC_HOST = re.compile(r"(\d+(\.\d+){3}|\[[\da-fA-F:]+\]):\d+[/?]")  # Any other `name:123/` may begin a login.
HOST_AND_PORT = r"(\[[^/]*\]|[^/:]*)(:\d+)?/"
# A label precedes the URL in a list's line such as "gate rtsp://..." or "#rtsp://...".
LABEL = re.compile(r"[^:/=?@]*[^\w:/=?@+.-](?=[A-Za-z]+:/)")
HALVED_SCHEME = re.compile(r"^(https?|rt[ms]p[est]*|srt):/(?!/)", re.IGNORECASE)  # `Path` turns "//" into "/".
RTMP = re.compile(r"rtmp[est]*://", re.IGNORECASE)
HOST_FIRST = re.compile(r"[\w\[][^/]*[.:]")  # Without a scheme, anything else is a local path.

ENCODED = "%(?:25)*"  # Each proxy on the way encodes the "%" again.
ENCODED_LOGIN = re.compile(
    rf"(?<=/)(?:[^/]*(?::|{ENCODED}3A).*(?:@|{ENCODED}40)[^/?]*|[^/?]*{ENCODED}(?:40[^/?]*|3D.*))", re.IGNORECASE
)
ANNOUNCED_SECRET = re.compile(r"(/(?:auth|key|pass|passwd|password|pwd|secret|token)/)[^/?]+", re.IGNORECASE)
PART = re.compile(r"(?<!\?v=)(?<=[/?&=;])[^/?&=;]+?(?=(?:\.(?:flv|m3u8|mp4|mpd|sdp|ts))?(?:[/?&=;]|$))")
# The jargon of cameras' paths, which is no more pronounceable than a key.
JARGON = re.compile(
    r"(?<![a-z])(?i:h\.?26[45]|m3u8|mp4|m?jpe?g|rt[ms]p|https?|hls|sdp|cgi|flv|nph|[dn]vr|cctv|ptz|chn?|[hs]d)(?![a-z])"
    r"|(?<=[a-z])(?:H26[45]|Jpeg|JPEG|HD)(?![a-z])|(?<=\d{3})[xp](?![a-z])"
)
LETTERS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
WORD = re.compile(r"(?=.*[aeiouy])(?!.*(?:[^aeiouy]{5}|q[^u]|[jvxz][^aeiouyt]))[a-z]{3,15}", re.IGNORECASE)
SERIAL = re.compile(r"\d{9}|(?<![a-z\d])(?=\d*[a-f])(?=[a-f]*\d)[a-f\d]{8,}(?![a-z\d])", re.IGNORECASE)
MIN_TOKEN_CHARACTERS = 8


def without_secrets(source: str) -> str:
    """Drops the user and password, and hides parameters' values, the fragment, and keys in the path."""
    if label := LABEL.match(source):
        return label[0] + without_secrets(source[label.end() :])
    source = HALVED_SCHEME.sub(r"\1://", source)
    scheme = match.group() if (match := SCHEME.match(source)) else ""
    rest = source[len(scheme) :]
    # People type passwords with a bare "/" or "@", so cut at the last "@" if a login may precede it.
    login, at, place = rest.rpartition("@")
    is_in_path = re.search("[/?]", login)
    if at and is_in_path and re.search("[=?]", login):  # The "@" ends a login, or is within a parameter.
        if re.match("[^/?]*[:@]", login) and not NUMERIC_HOST.match(login):
            return scheme + "***"
    elif at and re.match(HOST_AND_PORT + ("" if RTMP.match(scheme) else ".*#"), login):
        return scheme + "***"  # The "@" ends a login, or is within a stream key or a fragment.
    elif at and (":" in login or not is_in_path):
        rest = place
    if not scheme and not HOST_FIRST.match(rest):
        return _without_values(rest)
    rest, has_fragment, _ = rest.partition("#")
    host, slash, path = _without_values(rest).partition("/")
    host = re.split(f"{ENCODED}40", host)[-1]
    if RTMP.match(scheme):
        path = re.sub("/.+", "/***", path, flags=re.DOTALL)  # The stream key follows the application's name.
    return scheme + host + _without_keys(slash + path) + ("#***" if has_fragment else "")


def _without_keys(path: str) -> str:
    path = ANNOUNCED_SECRET.sub(r"\1***", ENCODED_LOGIN.sub("***", path))
    return PART.sub(lambda part: "***" if _looks_like_token(part[0]) else part[0], path)


def _looks_like_token(part: str) -> bool:
    """Tells random characters from a name, which people make of words and short numbers."""
    text = JARGON.sub("_", unquote(part))
    runs = re.findall("[A-Za-z0-9]+", text)
    if len("".join(runs)) < MIN_TOKEN_CHARACTERS:
        return False
    stray = [letters for letters in LETTERS.findall(text) if not WORD.fullmatch(letters)]
    # The longer a run without a separator, the fewer strays it takes.
    longest = max(map(len, runs))
    most_strays = 0 if longest >= 14 else 1 if longest >= 10 else 2
    return len(stray) > most_strays or len("".join(stray)) >= 4 or bool(SERIAL.search(text))


def _without_values(place: str) -> str:
    """Hides parameters' values. What follows a hidden one may be more of it, so only known keys are shown there."""
    head = re.match(r"[^?&=]*(?=[?&]|$)|[^?&=]*[/;]|", place)
    assert head
    shown, follows_secret = head[0], False
    for separator, parameter in re.findall(r"([?&]|^(?=.))([^&]*)", place[head.end() :], re.DOTALL):
        key, _, value = parameter.partition("=")
        if not parameter or (key.lower() in HARMLESS_KEYS and value and not re.search("[=?@]", value)):
            shown += separator + parameter
            continue
        is_named = value.strip("=") and (not follows_secret or key.lower() in HARMLESS_KEYS | LOGIN_KEYS)
        shown, follows_secret = shown + separator + (f"{key}=***" if is_named else "***"), True
    return shown
