"""The command line: argument parsing and printing only."""

import gc
from importlib import metadata
from typing import Annotated

import typer

from nmsfuse import files
from nmsfuse.cli import accuracy, checking, deploying, detecting, fusing, measuring
from nmsfuse.cli.help import GroupedCommand
from nmsfuse.cli.options import Command
from nmsfuse.cli.output import BAD_INPUT, ENGINE_FAILURE, FAILED_CHECK, complain
from nmsfuse.errors import EngineError, NmsfuseError, ParityError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_COMMANDS: dict[str, Command] = {
    "inspect": fusing.inspect,
    "attach": fusing.attach,
    "export": fusing.export,
    "verify": checking.verify,
    "detect": detecting.detect,
    "bench": measuring.bench,
    "eval": accuracy.evaluate,
    "tune": accuracy.tune,
    "build": deploying.build,
    "triton": deploying.triton,
    "deepstream": deploying.deepstream,
    "library-path": deploying.library_path,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=GroupedCommand)(command)


@app.callback(invoke_without_command=True)
def _overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Put any non-maximum suppression into a detector's ONNX graph, and prove it right."""
    if version:
        print(metadata.version("nmsfuse"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@files.protecting_inputs
def main(arguments: list[str] | None = None) -> int:
    """The exit status: 0 for success, 1 for a failed check, 2 for bad input, and 3 if an
    engine fails."""
    try:
        return app(arguments, prog_name="nmsfuse", standalone_mode=False) or 0
    except NmsfuseError as error:
        complain(str(error))
        if isinstance(error, EngineError):
            return ENGINE_FAILURE
        return FAILED_CHECK if isinstance(error, ParityError) else BAD_INPUT
    except typer.TyperException as error:
        complain(f"{error.format_message().rstrip('.')}. See --help.")
        return BAD_INPUT


def run() -> int:
    """`main` for a process of its own. Python would spend a second on searching torch's objects
    for garbage, while it imports them and again at exit."""
    gc.set_threshold(20_000)
    try:
        return main()
    finally:
        gc.freeze()
