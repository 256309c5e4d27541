"""The `zoo` command line."""

lazy from zoo.cli.application import app, main

__all__ = ["app", "main"]
