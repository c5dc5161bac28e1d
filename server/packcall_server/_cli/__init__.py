"""The command line. Nothing else in the package imports it."""

import click

from packcall._version import RUNTIME_LINE, __version__
from packcall_server._cli import call, demo, jobs, named, operating, queries, serve
from packcall_server._cli.stubs.command import stubs

_COMMANDS = [serve.serve, call.call, jobs.job, demo.demo, named.named, stubs, *queries.COMMANDS, *operating.COMMANDS]


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message=f"{RUNTIME_LINE} version=%(version)s")
def commands() -> None:
    """Serve Python functions, compiled kernels and ONNX models over gRPC, and call them."""
