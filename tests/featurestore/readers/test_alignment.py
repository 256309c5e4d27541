"""Parts with different columns, read as rows to score."""

import pytest

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import locate
from zoo_featurestore.readers.schema import FileSpec

COLUMNS = ["site", "app", "device", "price"]


def read_prices(directory, second_part):
    (directory / "1.csv").write_text("site,app,device,price\na,b,c,1\n")
    (directory / "2.csv").write_text(second_part)
    sources = locate.open_sources(directory, directory, FileSpec(), COLUMNS, keep_empty_rows=True)
    return [batch["price"][0].as_py() for source in sources for batch in source.iter_batches(COLUMNS)]


def test_alignment_refuses_a_part_with_a_renamed_column(tmp_path):
    with pytest.raises(UserError, match=r"2\.csv has no column 'price'.*'unit_price'"):
        read_prices(tmp_path, "site,app,device,unit_price\na,b,c,2\n")


def test_alignment_reads_a_column_that_a_part_lacks_as_missing(tmp_path):
    assert read_prices(tmp_path, "site,app,device\na,b,c\n") == ["1", ""]
