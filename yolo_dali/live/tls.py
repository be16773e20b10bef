"""Whether to check a server's certificate, and against which authorities."""

import os
import ssl
from typing import NamedTuple, Self

SCHEMES = ("https:", "rtsps:", "rtmps:", "rtmpts:", "tls:")
DEBIAN_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
LEGACY_SERVER_CONNECT = 4  # OpenSSL's option, which Python names only from 3.12 on.
NO = ("0", "false", "n", "no", "off", "disable", "disabled")  # These are FFmpeg's spellings of false.


class Trust(NamedTuple):
    verify: bool
    ca_file: str | None
    cert_file: str | None
    key_file: str | None

    @classmethod
    def of(cls, options: dict[str, str]) -> Self:
        verify = (options.get("tls_verify") or options.get("verify") or "1").lower() not in NO
        ca_file = options.get("ca_file") or options.get("cafile") or _system_authorities()
        client = (options.get(f"{name}_file") or options.get(name) for name in ("cert", "key"))
        return cls(verify, ca_file, *client)

    def context(self) -> ssl.SSLContext:
        """Makes an SSL context. With `verify` off, it also accepts the old versions and ciphers that FFmpeg accepts."""
        context = ssl.create_default_context(cafile=self.ca_file if self.verify else None)
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
            context.options |= LEGACY_SERVER_CONNECT
            context.set_ciphers("ALL:!aNULL:@SECLEVEL=0")
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file)
        return context

    def for_ffmpeg(self) -> dict[str, str]:
        """Spells both settings out: PyAV's FFmpeg has its own default, and finds only Red Hat's authorities."""
        return {"tls_verify": str(int(self.verify))} | ({"ca_file": self.ca_file} if self.ca_file else {})


def is_checked(url: str, options: dict[str, str]) -> bool:
    return url.lower().startswith(SCHEMES) and Trust.of(options).verify


def _system_authorities() -> str | None:
    usual = (ssl.get_default_verify_paths().openssl_cafile, DEBIAN_AUTHORITIES)
    return os.environ.get("SSL_CERT_FILE") or next(filter(os.path.isfile, usual), None)
