"""Whether to check a server's certificate, and against which authorities."""

from __future__ import annotations

import os
import re
import ssl
from typing import NamedTuple

import cv2

SCHEMES = ("https:", "rtsps:", "rtmps:", "rtmpts:", "tls:")
FIRST_AVFORMAT_THAT_VERIFIES = 63
DEBIAN_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
NO = ("0", "false", "n", "no", "off", "disable", "disabled")  # As FFmpeg spells it.


class Trust(NamedTuple):
    verify: bool
    is_asked_for: bool
    ca_file: str | None
    cert_file: str | None
    key_file: str | None

    @classmethod
    def of(cls, options: dict[str, str]) -> Trust:
        asked = options.get("tls_verify") or options.get("verify")
        verify = asked.lower() not in NO if asked else opencv_verifies()
        ca_file = options.get("ca_file") or options.get("cafile") or _system_authorities()
        client = (options.get(f"{name}_file") or options.get(name) for name in ("cert", "key"))
        return cls(verify, verify and bool(asked), ca_file, *client)

    def for_ffmpeg(self) -> dict[str, str]:
        """PyAV's FFmpeg has a default of its own, and knows only where Red Hat keeps its authorities."""
        return {"tls_verify": str(int(self.verify))} | ({"ca_file": self.ca_file} if self.ca_file else {})

    def for_python(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif self.ca_file:
            context.load_verify_locations(self.ca_file)
        else:
            context.load_default_certs()
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file)
        return context


def opencv_verifies() -> bool:
    """What the installed OpenCV, and so YOLOv5, does unless it is told."""
    version = re.search(r"avformat:\s+YES \((\d+)", cv2.getBuildInformation())
    return not version or int(version[1]) >= FIRST_AVFORMAT_THAT_VERIFIES


def _system_authorities() -> str | None:
    usual = (ssl.get_default_verify_paths().openssl_cafile, DEBIAN_AUTHORITIES)
    return os.environ.get("SSL_CERT_FILE") or next(filter(os.path.isfile, usual), None)
