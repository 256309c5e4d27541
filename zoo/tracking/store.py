"""Resolves `MLFLOW_TRACKING_URI` to the MLflow store that a workspace logs to."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

lazy from sqlalchemy import make_url

from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.cache import compute_content_key

_WORKSPACE_STORE_KEY = "own"  # stored in file names
_DATABASE_URI = re.compile(r"(?P<dialect>sqlite|postgresql|mysql|mssql)(\+\w+)?://")  # the dialects of MLflow


@dataclass(frozen=True)
class TrackingStore:
    """A tracking server or a database.

    Attributes:
        key: Identifies the store in the workspace's file names, which must not contain an address or a password.
        uri: The tracking URI. That of a SQLite file is relative to `directory`.
        directory: For a database, the working directory of MLflow's processes and the parent of `mlruns`.
            None for a server, which chooses its own artifact locations.
        sqlite_path: The database file. Any store without one counts as remote.
    """

    key: str
    uri: str
    directory: Path | None = None
    sqlite_path: Path | None = None

    @classmethod
    def from_environment(cls, workspace_directory: Path) -> Self:
        """Return the store at `MLFLOW_TRACKING_URI`, or else `mlflow.db` in `workspace_directory`."""
        default_path = workspace_directory.resolve() / "mlflow.db"
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:
            return cls(_WORKSPACE_STORE_KEY, f"sqlite:///{default_path.name}", default_path.parent, default_path)
        database = _DATABASE_URI.match(uri)
        if database and database["dialect"] == "sqlite":
            path, relative_uri = _parse_sqlite_uri(uri)
            key = _WORKSPACE_STORE_KEY if path == default_path else compute_content_key(str(path))[:12]
            return cls(key, relative_uri, path.parent, path)
        return cls(compute_content_key(uri.rstrip("/"))[:12], uri, default_path.parent if database else None)

    @property
    def is_in_workspace(self) -> bool:
        """Whether this is the workspace's own `mlflow.db`."""
        return self.key == _WORKSPACE_STORE_KEY

    def get_artifact_location(self, experiment_name: str) -> str | None:
        """Return the artifact URI for a new experiment, or None to let the server choose."""
        if self.directory is None:
            return None
        # A URI, because MLflow misreads a plain path that contains "%".
        return (self.directory / "mlruns" / f"zoo-{compute_content_key(experiment_name)[:12]}").as_uri()


def _parse_sqlite_uri(uri: str) -> tuple[Path, str]:
    """Return the absolute path of the database file, and a URI for it that is relative to its directory."""
    url = make_url(uri)
    filename = url.database or ":memory:"
    if filename.startswith("file:") and "uri" in url.query:  # SQLite's own URI syntax
        filename = unquote(urlsplit(filename).path)
        url = url.set(query={})
    if filename == ":memory:":
        raise UserError(f"MLFLOW_TRACKING_URI={uri} is an in-memory database. Set it to sqlite:///PATH.")
    path = Path(filename).resolve()
    return path, url.set(database=path.name).render_as_string(hide_password=False)
