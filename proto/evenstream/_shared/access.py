"""API keys, checked the same way on both ports."""

import codecs
import hashlib
import hmac
import ipaddress
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from evenstream._shared.settings import SharedSettings
from evenstream.errors import StartupError, Unauthenticated

logger = logging.getLogger("evenstream.access")

_KEY = re.compile(r"[!-~]+")  # What both an HTTP header and gRPC metadata can carry.
_KEY_RULE = "a key is printable ASCII without spaces"


class ApiKeys:
    """With no keys, everyone is let in."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.first = keys[0] if keys else None
        self._digests = [digest(key) for key in keys]

    @classmethod
    def from_settings(cls, settings: SharedSettings) -> Self:
        if not all(_KEY.fullmatch(key) for key in settings.api_key):
            raise StartupError(f"--api-key is not usable: {_KEY_RULE}.")
        return cls([*settings.api_key, *(_read_keys(settings.api_key_file) if settings.api_key_file else [])])

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def check(self, offered: str | None) -> None:
        if not self.required:
            return
        if offered is None:
            raise Unauthenticated("This server needs an API key. Send it as 'Authorization: Bearer KEY'.")
        # Digests have one length, and every one is compared, so the time taken tells nothing.
        offered_digest = digest(offered)
        if not sum(hmac.compare_digest(offered_digest, known) for known in self._digests):
            raise Unauthenticated("The API key is not one of this server's.")

    def warn_if_exposed(self, host: str, port: int) -> None:
        if not self.required and not is_loopback(host):
            logger.warning("Anyone who can reach %s port %d can use the model. Set --api-key.", host, port)


def digest(key: str) -> str:
    """Tells keys apart without holding one."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _read_keys(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"--api-key-file {path} cannot be read: {error.strerror}.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = [line.strip() for line in data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines()]
    keys = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")}
    for number, key in keys.items():
        if not _KEY.fullmatch(key):
            raise StartupError(f"--api-key-file {path}, line {number}: {_KEY_RULE}, one a line, in UTF-8.")
    if not keys:
        raise StartupError(f"--api-key-file {path} holds no key, which would leave the server open. Add one.")
    return list(keys.values())
