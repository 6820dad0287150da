"""Reads a DSN, as a URL or as key=value pairs, and puts its options in the terms that asyncpg knows."""

from __future__ import annotations

import os
import re
import socket
import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode

from ..core.checks import printable
from ..core.errors import ConfigurationError

# A password with a bare / ? # or @ must not match, or a part of it would be shown as the host.
_URL = re.compile(
    r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://(?:(?P<login>[^/?#@]*)@|(?![^/?]*:[^/?]*[/?].*@))"
    r"(?P<hosts>(?:(?:[\w.%-]+|\[[\w:.%]+\])(?::\d+)?,?)*+(?::\d+)?)"
    r"(?:/(?P<dbname>[^?#@]*))?(?:\?(?P<query>[^=#@]*=[^#]*)?)?"
)
_PAIR = re.compile(r"([a-z_]+)\s*=\s*(?:'((?:\\.|[^\\'])*+)'|((?:\\.|[^\\\s'])++))(?:\s+|$)")
_QUOTED = re.compile(r"(?:psql\s+)?(['\"])(.*)\1")

# These tune another client, and mean nothing here. A pooler is recognised by what it does.
_IGNORED = (
    *("pgbouncer", "connection_limit", "pool_timeout", "schema", "supa", "statement_cache_size"),
    *("prepared_statement_cache_size", "client_encoding", "sslcompression", "sslsni", "load_balance_hosts"),
)
# To ignore one of these would connect elsewhere, or less safely, than was asked.
_UNSUPPORTED = ("hostaddr", "require_auth", "requirepeer", "sslcertmode", "sslcrldir", "replication")
_SSL_SWITCHES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}

Host = tuple[str, str]  # a name and a port, either of which may be empty


class Dsn:
    """Only `place`, which has no password, may be shown. Raises `ConfigurationError` for a DSN that cannot be used."""

    def __init__(self, text: str, context: ssl.SSLContext | None = None) -> None:
        self._options = options = _parse(text)
        self.hosts = _hosts(options.pop("host", ""), options.pop("port", ""))
        where = ",".join(map(_show, self.hosts)) + (f"/{options['dbname']}" if "dbname" in options else "")
        self.place = printable(where) or "the default socket"
        self.connect_timeout = self._take_number("connect_timeout")
        self.socket_options = self._take_socket_options()
        self.wants_channel_binding = self._take_requirement("channel_binding")
        self._drop_foreign_options()
        self._context = self._choose_tls(context)
        options.setdefault("application_name", options.pop("fallback_application_name", "queuety-async"))
        if len(self.hosts) > 1:
            options.setdefault("target_session_attrs", "read-write")

    def arguments(self, host: Host) -> dict[str, Any]:
        """What `asyncpg.connect` needs to reach one of the hosts. It sends unknown options on as server settings."""
        name, port = host
        query = urlencode(self._options | {"host": _show((name, "")), "port": port})
        return {"dsn": f"postgresql://?{query}", "ssl": self._context}

    def invalid(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"the DSN for {self.place} is not valid: {problem}")

    def _take_number(self, name: str, default: int = 0) -> int:
        value = self._options.pop(name, str(default))
        if not re.fullmatch(r"[0-9]{1,9}", value):
            raise self.invalid(f"{name} must be a whole number")
        return int(value)

    def _take_requirement(self, name: str) -> bool:
        value = self._options.pop(name, "prefer")
        if value not in ("disable", "prefer", "require"):
            raise self.invalid(f"{name} must be disable, prefer or require")
        return value == "require"

    def _take_socket_options(self) -> list[tuple[int, int, int]]:
        chosen: list[tuple[int, int, int]] = [
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE, self._take_number("keepalives", 1))
        ]
        for name, constant in _TCP_OPTIONS.items():
            if (value := self._take_number(name)) and hasattr(socket, constant):
                chosen.append((socket.IPPROTO_TCP, getattr(socket, constant), value))
        return chosen

    def _drop_foreign_options(self) -> None:
        for name in _IGNORED:
            self._options.pop(name, None)
        for name in _UNSUPPORTED:
            if name in self._options:
                raise self.invalid(f"the option {name} is not supported, so remove it")
        if self._take_requirement("gssencmode"):
            raise self.invalid("gssencmode=require is not supported, so use sslmode=verify-full")

    def _choose_tls(self, context: ssl.SSLContext | None) -> ssl.SSLContext | None:
        """Return the context to connect with, or None to have asyncpg make one from the options."""
        options = self._options
        if switch := options.pop("ssl", None):
            options.setdefault("sslmode", _SSL_SWITCHES.get(switch.lower(), switch))
        if context is not None:
            if self.wants_channel_binding and context.verify_mode != ssl.CERT_REQUIRED:
                raise self.invalid("channel_binding=require needs an SSL context that verifies the server")
            return context
        # asyncpg cannot bind channels. Verifying the server's certificate keeps out the same impostor.
        if self.wants_channel_binding and options.get("sslmode") not in ("verify-ca", "verify-full"):
            options["sslmode"] = "verify-full"
        roots = options.get("sslrootcert", "system" if self.wants_channel_binding else None)
        if roots != "system":
            if roots and options.get("sslmode", "").startswith(("require", "verify")) and not os.path.exists(roots):
                raise self.invalid(f"sslrootcert names {roots!r}, and there is no such file")
            return None
        context = ssl.create_default_context()
        context.set_alpn_protocols(["postgresql"])
        if "sslcert" in options:
            try:
                context.load_cert_chain(options["sslcert"], options.get("sslkey"), options.get("sslpassword", ""))
            except OSError as error:
                raise self.invalid(f"sslcert and sslkey cannot be loaded: {error}") from None
        return context


def _parse(text: str) -> dict[str, str]:
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[2]
    if url := _URL.fullmatch(text):
        return _parse_url(url)
    if re.fullmatch(f"(?:{_PAIR.pattern})+", text):
        return {name: re.sub(r"\\(.)", r"\1", quoted or bare) for name, quoted, bare in _PAIR.findall(text)}
    raise ConfigurationError(
        'the DSN must be "embedded", or look like postgresql://user:password@host:5432/database, '
        'with any @ / ? or # in the password percent-encoded, or like "host=… user=… dbname=…"'
    )


def _parse_url(url: re.Match[str]) -> dict[str, str]:
    user, _, password = (url["login"] or "").partition(":")
    hosts = [re.split(r":(?=\d+$)|$", host)[:2] for host in url["hosts"].split(",")]
    parts = {
        "user": user,
        "password": password,
        "dbname": url["dbname"] or "",
        "host": ",".join(name for name, _ in hosts),
        "port": ",".join(port for _, port in hosts),
    }
    return dict(parse_qsl(url["query"] or "")) | {
        name: unquote(part) for name, part in parts.items() if part.strip(",")
    }


def _hosts(names: str, ports: str) -> list[Host]:
    each_name, each_port = names.split(","), ports.split(",")
    if len(each_port) == 1:
        each_port *= len(each_name)
    if len(each_port) != len(each_name) or not re.fullmatch(r"[0-9,]*", ports):
        raise ConfigurationError("the DSN has a bad port: give one number, or one for each host")
    hosts = []
    for name, port in zip(each_name, each_port, strict=True):
        # SQLAlchemy's URLs may have the port within the host option.
        if both := re.fullmatch(r"([^:/]+|\[.+\]):(\d+)", name):
            name, port = both.groups()
        hosts.append((name.strip("[]"), port))
    return hosts


def _show(host: Host) -> str:
    name, port = host
    is_ipv6 = ":" in name and not name.startswith("/")
    return (f"[{name}]" if is_ipv6 else name) + (f":{port}" if port else "")
