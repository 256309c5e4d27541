"""Runs the `zoo` command from a checkout. This file is not installed."""

from zoo.cli import main

if __name__ == "__main__":
    main()
