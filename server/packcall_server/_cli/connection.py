"""What the client commands share: their flags, their client, and how they fail."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import packcall
from packcall_server._access.tokens import read_token_file
from packcall_server._cli import parsing
from packcall_server._cli.rendering import printable_lines
from packcall_server._cli.server_flags import token_variable
from packcall_server._cli.signals import INTERRUPTED_EXIT
from packcall_server._settings import Settings

_SERVER_HELP = "HOST:PORT or unix:PATH, or replicas as HOST:PORT,HOST:PORT."
_NAME_HELP = "The name in the server's certificate, if it is not the address's."
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def options(default_timeout: str | None = "10") -> list[click.Parameter]:
    """A variable that means something else to a server, which may share this environment, has CLIENT in its name."""

    def option(flag: str, variable: str, description: str, **how: Any) -> click.Option:
        return click.Option([flag], envvar=variable, show_envvar=True, show_default=True, help=description, **how)

    return [
        option("--server", "PACKCALL_SERVER", _SERVER_HELP, metavar="ADDRESS", default=Settings.listen),
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
        option(
            "--timeout",
            "PACKCALL_TIMEOUT",
            "Give up after this long.",
            type=parsing.seconds,
            metavar="SECONDS",
            default=default_timeout,
        ),
        option(
            "--token-file",
            "PACKCALL_TOKEN_FILE",
            "Send the bearer token in this file, or set PACKCALL_TOKEN.",
            type=Path,
            metavar="FILE",
        ),
        option("--insecure", "PACKCALL_CLIENT_INSECURE", "Send the token in clear beyond loopback.", is_flag=True),
        option("--tls", "PACKCALL_CLIENT_TLS", "Use TLS. Each of the next four implies it.", is_flag=True),
        option("--tls-ca", "PACKCALL_CLIENT_TLS_CA", "Trust this PEM authority instead of public ones.", type=_FILE),
        option("--tls-cert", "PACKCALL_CLIENT_TLS_CERT", "Present this PEM client certificate.", type=_FILE),
        option("--tls-key", "PACKCALL_CLIENT_TLS_KEY", "The client certificate's PEM private key.", type=_FILE),
        option("--tls-server-name", "PACKCALL_CLIENT_TLS_SERVER_NAME", _NAME_HELP, metavar="NAME"),
    ]


@dataclass(frozen=True)
class Connection:
    """The values of `options`."""

    server: str
    timeout: float | None
    token_file: Path | None
    insecure: bool
    tls: bool
    tls_ca: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    tls_server_name: str | None

    @contextlib.contextmanager
    def open(self, *, with_token: bool = True) -> Iterator[packcall.Client]:
        """Yield a client, and turn its errors into one message each."""
        try:
            client = packcall.connect(
                self._addresses(),
                token=self._token() if with_token else None,
                tls=self._tls(),
                insecure=self.insecure,
                timeout=self.timeout,
            )
        except (OSError, ValueError) as error:
            raise click.ClickException(str(error)) from None
        try:
            with client:
                yield client
        except packcall.PackcallError as error:
            named = f"{type(error).__name__}: {error}"
            # A function's own error may have the name of one of ours, which would say that it did not run.
            if isinstance(error, packcall.RemoteError) and error.kind not in packcall.__all__:
                named = str(error)
            raise click.ClickException(printable_lines(named)) from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(INTERRUPTED_EXIT) from None

    def _addresses(self) -> str | list[str]:
        is_one = "," not in self.server or self.server.startswith("unix")
        return self.server if is_one else [address.strip() for address in self.server.split(",")]

    def _token(self) -> str | None:
        return token_variable() if self.token_file is None else read_token_file(self.token_file)

    def _tls(self) -> packcall.TLS | bool:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise click.UsageError("--tls-cert and --tls-key go together")
        if self.tls_ca or self.tls_cert or self.tls_server_name:
            return packcall.TLS(self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name)
        return self.tls
