"""Access files for tests. The token of NAME is token-of-NAME."""

import json

from click.testing import CliRunner

import packcall
from packcall_server._access.access_file import entry_for
from packcall_server._cli import commands
from tests.support import wait_until


class AccessFile:
    def __init__(self, path):
        self.path = path

    def write(self, callers):
        self.path.write_text("".join(entry_for(name, f"token-of-{name}", rights) for name, rights in callers.items()))
        return self.path


def command(server, name, *arguments):
    """Run the command line as that caller."""
    address = server if isinstance(server, str) else server.address
    variables = {"PACKCALL_TOKEN": name and f"token-of-{name}", "PACKCALL_SERVER": address}
    return CliRunner().invoke(commands, arguments, env=variables, catch_exceptions=False)


def listed(server, name, *arguments):
    result = command(server, name, *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def wait_for_link(client, link):
    """For a caller that may have no right at all. A failed call tells its link too."""

    def transport():
        try:
            client.call("no such function")
        except (packcall.PermissionDenied, packcall.FunctionNotFound) as error:
            return error.stats.transport

    wait_until(lambda: transport() == link)
    return client
