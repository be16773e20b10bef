"""Whether to check a server's certificate, and against which authorities."""

from __future__ import annotations

import os
import ssl
from typing import NamedTuple

SCHEMES = ("https:", "rtsps:", "rtmps:", "rtmpts:", "tls:")
DEBIAN_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
NO = ("0", "false", "n", "no", "off", "disable", "disabled")  # As FFmpeg spells it.


class Trust(NamedTuple):
    verify: bool
    ca_file: str | None
    cert_file: str | None
    key_file: str | None

    @classmethod
    def of(cls, options: dict[str, str]) -> Trust:
        verify = (options.get("tls_verify") or options.get("verify") or "1").lower() not in NO
        ca_file = options.get("ca_file") or options.get("cafile") or _system_authorities()
        client = (options.get(f"{name}_file") or options.get(name) for name in ("cert", "key"))
        return cls(verify, ca_file, *client)

    def for_ffmpeg(self) -> dict[str, str]:
        """PyAV's FFmpeg has a default of its own, and knows only where Red Hat keeps its authorities."""
        return {"tls_verify": str(int(self.verify))} | ({"ca_file": self.ca_file} if self.ca_file else {})


def is_checked(url: str, options: dict[str, str]) -> bool:
    return url.lower().startswith(SCHEMES) and Trust.of(options).verify


def _system_authorities() -> str | None:
    usual = (ssl.get_default_verify_paths().openssl_cafile, DEBIAN_AUTHORITIES)
    return os.environ.get("SSL_CERT_FILE") or next(filter(os.path.isfile, usual), None)
