"""What a reader may inspect to decide whether a file is in its format."""

from collections.abc import Collection
from dataclasses import dataclass, field

from zoo_featurestore.readers import text_streams
from zoo_featurestore.readers.remote import FilePath
from zoo_featurestore.readers.schema import FileSpec

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")


@dataclass
class FileProbe:
    """A `file` to open under `spec`. The `expected` column names identify its header."""

    file: FilePath
    spec: FileSpec
    expected: Collection[str]
    _first_lines: list[str] | None = field(default=None, init=False)

    @property
    def suffix(self) -> str:
        """The last file extension, in lower case."""
        return self.file.suffix.lower()

    @property
    def has_text_suffix(self) -> bool:
        """Whether the extension is that of uncompressed text."""
        return self.suffix in _TEXT_SUFFIXES

    def has_magic(self, magic: bytes) -> bool:
        """Return whether the file starts with `magic`. A file with a text suffix is not read, and never does."""
        if self.has_text_suffix:
            return False
        with self.file.open("rb") as stream:
            return stream.read(len(magic)) == magic

    def read_first_lines(self) -> list[str]:
        """Return the complete lines in the first megabyte. They are read once."""
        if self._first_lines is None:
            self._first_lines = text_streams.read_first_lines(self.file, self.spec.encoding)
        return self._first_lines
