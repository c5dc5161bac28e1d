"""What the client commands share: their flags, their client, and how they fail."""

from __future__ import annotations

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

_FILE: dict[str, Any] = {"type": click.Path(exists=True, dir_okay=False, path_type=Path)}
_SWITCH: dict[str, Any] = {"is_flag": True}
# Each one's variable, its help, and the rest for click. A variable that means something else to a server, which may
# share this environment, has CLIENT in its name.
_FLAGS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "--server": ("SERVER", "HOST:PORT or unix:PATH, or replicas as HOST:PORT,HOST:PORT.", {"metavar": "ADDRESS"}),
    "--timeout": ("TIMEOUT", "Give up after this long.", {"type": parsing.seconds, "metavar": "SECONDS"}),
    "--token-file": ("TOKEN_FILE", "Send the bearer token in this file, or set PACKCALL_TOKEN.", {"metavar": "FILE"}),
    "--insecure": ("CLIENT_INSECURE", "Send the token in clear beyond loopback.", _SWITCH),
    "--tls": ("CLIENT_TLS", "Use TLS. Each of the next four implies it.", _SWITCH),
    "--tls-ca": ("CLIENT_TLS_CA", "Trust this PEM authority instead of public ones.", _FILE),
    "--tls-cert": ("CLIENT_TLS_CERT", "Present this PEM client certificate.", _FILE),
    "--tls-key": ("CLIENT_TLS_KEY", "The client certificate's PEM private key.", _FILE),
    "--tls-server-name": (
        "CLIENT_TLS_SERVER_NAME",
        "The name in the server's certificate, if it is not the address's.",
        {"metavar": "NAME"},
    ),
}
VARIABLES = [f"PACKCALL_{variable}" for variable, _, _ in _FLAGS.values()]


class ClientCommand(click.Command):
    """Its function gets `as_json`, and a `client` in the place of the flags that make one."""

    def __init__(self, timeout: str | None = "10", has_json: bool = True, sends_token: bool = True, **how: Any) -> None:
        super().__init__(**how)
        self._sends_token = sends_token
        self._flags = [
            click.Option([flag], envvar=f"PACKCALL_{variable}", help=text, show_envvar=True, show_default=True, **rest)
            for flag, (variable, text, rest) in _FLAGS.items()
        ]
        self.context_settings["default_map"] = {"server": Settings.listen, "timeout": timeout}
        as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print JSON.")
        self.params[:0] = [*self._flags, as_json] if has_json else self._flags

    def invoke(self, ctx: click.Context) -> None:
        """Each error of the client's becomes one message."""
        ctx.obj = {each.name: ctx.params.pop(str(each.name)) for each in self._flags}
        shows_traceback = ctx.params.pop("traceback", False)
        try:
            with self._connect(**ctx.obj) as ctx.params["client"]:
                super().invoke(ctx)
        except packcall.PackcallError as error:
            message = f"{type(error).__name__}: {error}"
            if isinstance(error, packcall.RemoteError):
                if shows_traceback and error.traceback:
                    click.echo(printable_lines(error.traceback.rstrip()), err=True)
                # A function's own error may have the name of one of ours, which would say that it did not run.
                message = message if error.kind in packcall.__all__ else str(error)
            raise click.ClickException(printable_lines(message)) from None
        except TimeoutError as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(INTERRUPTED_EXIT) from None

    def _connect(
        self, server: str, timeout: float | None, token_file: str | None, insecure: bool, **tls: Any
    ) -> packcall.Client:
        addresses = [server] if server.startswith("unix") else server.split(",")
        try:
            token = None
            if self._sends_token:
                token = token_variable() if token_file is None else read_token_file(token_file)
            return packcall.connect(addresses, token=token, tls=_tls(**tls), insecure=insecure, timeout=timeout)
        except (OSError, ValueError) as error:
            raise click.ClickException(str(error)) from None


class ClientGroup(click.Group):
    command_class = ClientCommand


def timeout() -> float | None:
    """The running command's --timeout, for what does not take its client's."""
    seconds: float | None = click.get_current_context().obj["timeout"]
    return seconds


def _tls(
    tls: bool, tls_ca: Path | None, tls_cert: Path | None, tls_key: Path | None, tls_server_name: str | None
) -> packcall.TLS | bool:
    if (tls_cert is None) != (tls_key is None):
        raise click.UsageError("--tls-cert and --tls-key go together", click.get_current_context())
    return packcall.TLS(tls_ca, tls_cert, tls_key, tls_server_name) if tls_ca or tls_cert or tls_server_name else tls
