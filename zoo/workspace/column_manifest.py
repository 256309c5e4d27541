"""`columns.json`, which names the cached columns of the workspace's latest recipe."""

from dataclasses import dataclass
from typing import Self

from zoo.artifacts.manifest import read_manifest, write_manifest
from zoo.workspace.layout import WorkspaceLayout
from zoo.workspace.output import replace_atomically

FILE_NAME = "columns.json"


@dataclass(frozen=True)
class ColumnManifest:
    """The cache keys of a table and of its features, for the training rows and for the test rows.

    Format 1 has no test keys, because its columns include the test partitions.
    """

    table_key: str
    feature_keys: dict[str, str]
    test_table_key: str | None
    test_feature_keys: dict[str, str]

    @classmethod
    def from_workspace(cls, workspace: WorkspaceLayout) -> Self | None:
        """Return the manifest of `workspace`, or None if it has none."""
        path = workspace.directory / FILE_NAME
        if not path.exists():
            return None
        stored = read_manifest(path)
        return cls(stored["table"], stored["features"], stored.get("test_table"), stored.get("test_features", {}))

    def write_to_workspace(self, workspace: WorkspaceLayout) -> None:
        """Replace the manifest of `workspace` atomically."""
        content = {
            "table": self.table_key,
            "features": self.feature_keys,
            "test_table": self.test_table_key,
            "test_features": self.test_feature_keys,
        }
        with replace_atomically(workspace.directory / FILE_NAME) as temporary_path:
            write_manifest(temporary_path, content)
