"""The listening socket, and the rules for who may send requests to it."""

import errno
import hmac
import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from zoo_featurestore.errors import UserError

TOKEN_VARIABLE = "ZOO_SERVE_TOKEN"
MIN_TOKEN_LENGTH = 16
MAX_PORT = 65535
LISTEN_BACKLOG = 2048
_LOOPBACK_HOST = re.compile(rb"(localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d*)?", re.IGNORECASE)

type Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class AccessPolicy:
    """The checks on request headers for a server on a loopback address or another, with a bearer `token` or none."""

    is_loopback: bool
    token: bytes | None = field(repr=False)

    @classmethod
    def from_address(cls, address: Address, token_file: Path | None) -> Self:
        """Return the policy for `address`, with the token in `token_file` or else in the environment."""
        token = _read_token(token_file)
        if token is None and not address.is_loopback:
            raise UserError(
                f"--host {address} accepts connections from other machines, so it requires a token. "
                f"Set {TOKEN_VARIABLE}, or pass --token-file."
            )
        return cls(address.is_loopback, token)

    def is_host_allowed(self, host: bytes | None) -> bool:
        """Return whether to accept the Host header `host`. On loopback, another name may be DNS rebinding."""
        return not self.is_loopback or host is None or _LOOPBACK_HOST.fullmatch(host) is not None

    def is_authorized(self, authorization: bytes) -> bool:
        """Return whether the Authorization header `authorization` has the token, compared in constant time."""
        if self.token is None:
            return True
        scheme, _, credentials = authorization.partition(b" ")
        return hmac.compare_digest(credentials.strip(), self.token) and scheme.lower() == b"bearer"


def _read_token(token_file: Path | None) -> bytes | None:
    if token_file is not None:
        origin = f"--token-file {token_file}"
        try:
            text = token_file.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise UserError(f"{origin}: {error.strerror}.") from None
    elif text := os.environ.get(TOKEN_VARIABLE, ""):
        origin = TOKEN_VARIABLE
    else:
        return None
    token = text.strip()
    if len(token) < MIN_TOKEN_LENGTH or not re.fullmatch("[!-~]+", token):
        raise UserError(
            f"{origin} must hold at least {MIN_TOKEN_LENGTH} printable ASCII characters, without spaces. "
            "Generate a token with `openssl rand -hex 32`."
        )
    return token.encode()


def parse_address(host: str) -> Address:
    """Return the IP address that the option `host` names."""
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        raise UserError(f"--host must be an IP address, such as 127.0.0.1 or 0.0.0.0, got {host!r}.") from None


def open_listener(address: Address, port: int) -> socket.socket:
    """Return a socket that listens on `address` and `port`. Port 0 selects a free one."""
    if not 0 <= port <= MAX_PORT:
        raise UserError(f"--port must be from 0 to {MAX_PORT}, got {port}.")
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        return socket.create_server((str(address), port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} of {address} is in use. Choose another with --port.") from None
        reason = os.strerror(error.errno) if error.errno else error
        raise UserError(f"Cannot listen on port {port} of {address}: {reason}. Change --host or --port.") from None


def format_url(listener: socket.socket) -> str:
    """Return the base URL of `listener`."""
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
