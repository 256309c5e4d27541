"""Lists the current files of a Delta table from its transaction log, through the `deltalake` library."""

import json
import shutil
import tempfile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.remote import FilePath, RemotePath

LOG_DIRECTORY = "_delta_log"
# The reader features under which each listed file is plain Parquet and all its rows are current.
_SUPPORTED_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "columnMapping"}


def list_delta_files(table: FilePath) -> dict[FilePath, dict[str, str | None]]:
    """Return each data file in the latest version of the Delta `table`, with its partition values."""
    if isinstance(table, Path):
        actions = _read_add_actions(table, str(table))
    else:
        with tempfile.TemporaryDirectory(prefix="zoo-") as directory:
            _download_log(table / LOG_DIRECTORY, Path(directory, LOG_DIRECTORY))
            actions = _read_add_actions(Path(directory), str(table))
    partition_columns = [name for name in actions.column_names if name.startswith("partition.")]
    files: dict[FilePath, dict[str, str | None]] = {}
    for action in actions.select(["path", *partition_columns]).to_pylist():
        relative_path = unquote(action.pop("path"))
        if ":/" in relative_path or relative_path.startswith("/"):
            raise UserError(f"{table} is a shallow clone of a Delta table, which is not read. Export it to Parquet.")
        files[table / relative_path] = {
            name.removeprefix("partition."): None if value is None else str(value) for name, value in action.items()
        }
    return files


def _read_add_actions(directory: Path, name: str) -> pa.Table:
    try:
        import deltalake
    except ImportError:
        raise UserError(f"{name} is a Delta table. Install the extra: pip install 'clickzoo[delta]'.") from None
    try:
        table = deltalake.DeltaTable(directory.absolute().as_uri())
        unsupported = set(table.protocol().reader_features or ()) - _SUPPORTED_FEATURES
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            unsupported.add("columnMapping")
        if not unsupported:
            return pa.table(table.get_add_actions(flatten=True))
    except Exception as error:  # the library raises plain `Exception` for some invalid logs
        detail = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is a Delta table whose {LOG_DIRECTORY} cannot be read: {detail}") from None
    features = ", ".join(sorted(unsupported))
    raise UserError(f"{name} is a Delta table that uses {features}, which is not read. Export it to Parquet.")


def _download_log(log: RemotePath, destination: Path) -> None:
    """Copy the log from its last checkpoint on, so that fsspec is the only client that needs credentials."""
    first_version = 0
    if (pointer := log / "_last_checkpoint").is_file():
        with pointer.open() as stream:
            try:
                first_version = int(json.load(stream)["version"])
            except ValueError, KeyError, TypeError:
                raise UserError(f"{pointer} is invalid, so the Delta table cannot be read.") from None
    for file in log.list_files():
        version = file.name.partition(".")[0]
        components = file.parts[len(log.parts) :]
        if ".." in components or (version.isdecimal() and int(version) < first_version):
            continue
        target = destination.joinpath(*components)
        target.parent.mkdir(parents=True, exist_ok=True)
        with file.open() as stream, target.open("wb") as output:
            shutil.copyfileobj(stream, output)
