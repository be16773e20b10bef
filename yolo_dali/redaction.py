"""Shows an address without its secrets."""

from __future__ import annotations

import re

# Any other parameter may be a secret, whatever its name.
HARMLESS_KEYS = frozenset(
    "action cam camera ch channel codec fps profile resolution stream subtype v videocodec".split()  # noqa: SIM905
)
LOGIN_KEYS = frozenset(("user", "username", "usr", "password", "passwd", "pass", "pwd", "token", "key"))
SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
NUMERIC_HOST = re.compile(r"(\d+(\.\d+){3}|\[[\da-fA-F:]+\]):\d+[/?]")  # Any other `name:123/` may begin a login.


def without_secrets(source: str) -> str:
    """Drops the user and password, and hides the values of parameters."""
    scheme = match.group() if (match := SCHEME.match(source)) else ""
    rest = source[len(scheme) :]
    # People type passwords with a bare "/" or "@", so cut at the last "@" if a login may precede it.
    login, at, place = rest.rpartition("@")
    is_in_path = re.search("[/?]", login)
    if at and is_in_path and re.search("[=?]", login):  # The "@" ends a login, or is within a parameter.
        if re.match("[^/?]*[:@]", login) and not NUMERIC_HOST.match(login):
            return scheme + "***"
    elif at and (":" in login or not is_in_path):
        rest = place
    return scheme + _without_values(rest)


def _without_values(place: str) -> str:
    """A value runs to the next "&". What follows a hidden one may be more of it, so only known keys are shown there."""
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
