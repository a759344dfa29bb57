"""The `turnlog` command. Each subcommand is a module, imported when it is asked for."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from turnlog._tools.cli.database import accept_database_options
from turnlog._tools.cli.failures import one_line_errors

# A command's name, and its "module:attribute" in this package.
_COMMANDS = {
    "demo": "demo:demo",
    "migrate": "migrate:migrate",
    "downgrade": "migrate:downgrade",
    "distribute": "distribute:distribute",
    "import": "import_:import_",
    "export": "export:export",
    "adopt": "adopt:adopt",
    "inspect": "inspect:inspect",
    "show": "show:show",
    "context": "context:context",
    "status": "status:status",
    "verify": "verify:verify",
    "rebuild": "rebuild:rebuild",
    "erase": "erase:erase",
    "redact": "redact:redact",
    "prune": "prune:prune",
    "expire": "expire:expire",
    "server": "server:server",
}


class _Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS and cmd_name not in self.commands:
            module, attribute = _COMMANDS[cmd_name].split(":")
            command = getattr(import_module(f"{__name__}.{module}"), attribute)
            self.add_command(accept_database_options(command), cmd_name)
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        with one_line_errors():
            return super().invoke(ctx)


@accept_database_options
@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="turnlog")
def main() -> None:
    """An agent's conversation, recorded once in PostgreSQL.

    With neither --dsn nor TURNLOG_DSN, it uses a private server on this machine.
    """
    sys.set_int_max_str_digits(0)  # JSON puts no bound on a number.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
