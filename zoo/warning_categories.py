"""The warning categories of the Python API."""

import warnings
from collections.abc import Iterable
from pathlib import Path

_PACKAGE_PREFIX = (f"{Path(__file__).parent}/",)


class InputWarning(UserWarning):
    """The rows to score have drifted from the validation rows, or overlap the training rows."""


class LeakageWarning(UserWarning):
    """A validation score is near-perfect, which suggests that a feature contains the label."""


def emit_warnings(messages: Iterable[str], category: type[Warning] = InputWarning) -> None:
    """Issue each of `messages` as a warning of `category`, attributed to the first caller outside this package."""
    for message in messages:
        warnings.warn(message, category, stacklevel=2, skip_file_prefixes=_PACKAGE_PREFIX)
