"""The Typer application. Each command parses its options, makes one call into `zoo`, and returns its output."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

import zoo
from zoo.cli import (
    backtest_command,
    evaluation_commands,
    scoring_commands,
    serve_command,
    training_commands,
    update_commands,
    workspace_commands,
)
from zoo.cli.formatting import CommandOutput
from zoo.cli.options import (
    SHARED_PARAMETERS,
)
from zoo.warning_categories import InputWarning, LeakageWarning

# In the order of `zoo --help`. Each function's last parameter is `**options`, which receives the shared options.
COMMANDS: tuple[Callable[..., CommandOutput | None], ...] = (
    training_commands.demo,
    training_commands.init,
    training_commands.features,
    training_commands.train,
    training_commands.ensemble,
    training_commands.run,
    update_commands.update,
    scoring_commands.predict,
    scoring_commands.export,
    serve_command.serve,
    evaluation_commands.report,
    evaluation_commands.evaluate,
    backtest_command.backtest,
    workspace_commands.runs,
    workspace_commands.plugins,
    workspace_commands.sql,
    training_commands.tune,
    workspace_commands.clean,
    workspace_commands.ui,
)


def create_application() -> typer.Typer:
    """Return the application with every function of `COMMANDS` as a subcommand."""
    application = typer.Typer(
        description="From a raw event log to calibrated click or repeat-buyer probabilities. "
        "Start with `zoo demo` or `zoo init`.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for function in COMMANDS:
        application.command(function.__name__, description=function.__doc__)(_wrap_command(function))
    return application


def _wrap_command(function: Callable[..., CommandOutput | None]) -> Callable[..., None]:
    """Return a function that also takes the shared options, and prints the output of `function`."""

    def run_command(**arguments: Any) -> None:
        as_json = arguments.pop("json")
        with _print_warnings(arguments["quiet"]):
            output = function(**arguments)
        if output is not None:
            if text := output.format_text(as_json):
                _print_result(text)
            raise typer.Exit(output.exit_code)

    *command_parameters, _ = inspect.signature(function).parameters.values()
    parameters = [*command_parameters, *SHARED_PARAMETERS]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


@contextmanager
def _print_warnings(quiet: bool) -> Iterator[None]:
    """Print each `InputWarning` as one line unless `quiet`. A `LeakageWarning` is printed with the result instead."""
    show_default = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *location: Any, **keywords: Any) -> None:
        if category is InputWarning:
            print(f"Warning: {message}", file=sys.stderr, flush=True)
        else:
            show_default(message, category, *location, **keywords)

    with warnings.catch_warnings(action="ignore" if quiet else "always", category=InputWarning):
        warnings.simplefilter("ignore", LeakageWarning)
        warnings.showwarning = show_warning
        yield


def _print_result(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise zoo.UserError(f"Cannot write to standard output: {error.strerror}.") from None


app = create_application()


def main() -> None:
    """Run the command line. A failure exits without joining threads, since a query may still run after Ctrl-C."""
    try:
        app(prog_name="zoo")
    except zoo.UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        exit_code = 2
    except SystemExit as exit_request:
        exit_code = int(exit_request.code or 0)
    if exit_code:
        sys.stderr.flush()
        os._exit(exit_code)
