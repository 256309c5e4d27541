"""The command that serves a model over HTTP."""

from typing import Annotated, Any

from typer import Argument, Option

import zoo


def serve(
    model: Annotated[str, Argument(description="A run, an export's directory or an MLflow URI.")],
    port: Annotated[int, Option(metavar="N", description="The TCP port; 0 selects a free one.")] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", description="The IP address to bind. Any but loopback requires a token.")
    ] = "127.0.0.1",
    workers: Annotated[int, Option(metavar="N", description="Worker processes; each uses one core.")] = 1,
    watch: Annotated[
        bool, Option("--watch", description="Swap in a new export, a moved alias or changed events.")
    ] = False,
    poll_interval: Annotated[float, Option(metavar="SECONDS", description="The time between checks.")] = 1.0,
    events: Annotated[
        list[str] | None, Option(metavar="PATH", description="Newer events: the whole log, or those since training.")
    ] = None,
    token_file: Annotated[
        str | None, Option(metavar="FILE", description="The bearer token. By default, ZOO_SERVE_TOKEN.")
    ] = None,
    **options: Any,
) -> None:
    """Score JSON requests over HTTP, until SIGTERM or Ctrl-C."""
    zoo.serve(
        model,
        port=port,
        host=host,
        workers=workers,
        watch=watch,
        poll_interval=poll_interval,
        events=events,
        token_file=token_file,
        **options,
    )
