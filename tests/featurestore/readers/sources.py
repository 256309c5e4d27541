"""Reads one column of a file or a table, without a feature store."""

from zoo_featurestore.readers import locate
from zoo_featurestore.readers.schema import FileSpec


def read_column(location, column, expected=(), **options):
    """Return the raw values of `column` in the file or table `given`."""
    (source,) = locate.open_sources(location, "", FileSpec(), [column, *expected], **options)
    return [value for batch in source.iter_batches([column]) for value in batch[column].to_pylist()]
