"""The only code that depends on MLflow's table layout; `pyproject.toml` bounds the MLflow version for it.

MLflow stores absolute artifact paths and has no API that changes those of an experiment, a run or a model version.
Logging a moved workspace again would change every MLflow run id and break the registered model versions.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

_LOCK_TIMEOUT_SECONDS = 30
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate_artifacts(database_path: Path) -> None:
    """Point the stored artifact paths at the `mlruns` beside `database_path`, in one transaction, if it has moved."""
    new_root = database_path.parent / "mlruns"
    with closing(sqlite3.connect(database_path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection, connection:
        old_root = _find_stored_root(connection, new_root)
        if old_root is None or old_root == new_root:
            return
        for table, column in _PATH_COLUMNS:
            for format_path in (Path.as_posix, Path.as_uri):
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column}, :old) = 1",
                    {"old": f"{format_path(old_root)}/", "new": f"{format_path(new_root)}/"},
                )


def is_model_registered(database_path: Path, mlflow_run_id: str) -> bool:
    """Return True if a model version refers to the run. Read-only; it spares `zoo clean` the import of MLflow."""
    query = "SELECT 1 FROM model_versions WHERE run_id = :id OR instr(source, :id)"
    with closing(sqlite3.connect(database_path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
        return connection.execute(query, {"id": mlflow_run_id}).fetchone() is not None


def _find_stored_root(connection: sqlite3.Connection, new_root: Path) -> Path | None:
    """Return the `mlruns` directory recorded for an experiment whose artifacts belong to this workspace."""
    query = "SELECT artifact_location FROM experiments WHERE artifact_location GLOB '*/mlruns/*' ORDER BY 1 DESC"
    for (location,) in connection.execute(query).fetchall():
        if location.startswith(("file:///", "/")):
            path = Path.from_uri(location) if location.startswith("file:") else Path(location)
            if path.name.startswith("zoo-") or (path.name == "0" and (new_root / "0").is_dir()):
                return path.parent
    return None
