"""The syntax of MLflow's run and model URIs. Parsing one does not import MLflow."""

import re
from dataclasses import dataclass
from typing import Self

from zoo_featurestore.errors import UserError

_SCHEME = re.compile(r"(runs?|models?):/", re.IGNORECASE)  # with misspellings, which then get a syntax error
_RUN_URI = re.compile(r"runs:/(?P<id>[0-9A-Za-z]+)(/model)?/?")
_VERSION_URI = re.compile(r"models:/(?P<name>[^/:@]+)/(?P<version>[0-9]{1,9})")
_ALIAS = re.compile(r"(models:/)?(?P<name>[^/:@]+)@(?P<alias>[\w-]{1,255})", re.ASCII)
_RESERVED_ALIAS = re.compile(r"latest|v[0-9]+", re.IGNORECASE)


@dataclass(frozen=True)
class RunUri:
    """The model of the MLflow run `mlflow_run_id`."""

    mlflow_run_id: str

    def __str__(self) -> str:
        return f"runs:/{self.mlflow_run_id}"


@dataclass(frozen=True)
class VersionUri:
    """Version `version` of the registered model `name`."""

    name: str
    version: int

    def __str__(self) -> str:
        return f"models:/{self.name}/{self.version}"


@dataclass(frozen=True)
class AliasUri:
    """The version of the registered model `name` that `alias` points to."""

    name: str
    alias: str

    def __str__(self) -> str:
        return f"models:/{self.name}@{self.alias}"

    @classmethod
    def from_option(cls, promote: str) -> Self:
        """Parse `promote`, the `NAME@ALIAS` of `--promote`."""
        match = _ALIAS.fullmatch(promote)
        if not match or _RESERVED_ALIAS.fullmatch(match["alias"]):
            raise UserError(
                f"--promote {promote}: write NAME@ALIAS, like clicks@champion. An alias has letters, digits, "
                "'_' and '-', and is neither 'latest' nor a version like 'v1'."
            )
        return cls(match["name"], match["alias"])


type ModelUri = RunUri | VersionUri | AliasUri


def is_model_uri(reference: object) -> bool:
    """Return whether `reference` is text that starts like `runs:/` or `models:/`."""
    return isinstance(reference, str) and bool(_SCHEME.match(reference))


def parse_model_uri(text: str) -> ModelUri:
    """Parse `text`, for which `is_model_uri` is true. Raise `UserError` if it has none of the three forms."""
    if match := _RUN_URI.fullmatch(text):
        return RunUri(match["id"])
    if match := _VERSION_URI.fullmatch(text):
        return VersionUri(match["name"], int(match["version"]))
    if match := _ALIAS.fullmatch(text):
        return AliasUri(match["name"], match["alias"])
    raise UserError(f"{text} is not a model URI. Write runs:/ID, models:/NAME/VERSION or models:/NAME@ALIAS.")
