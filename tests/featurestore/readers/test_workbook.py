"""Excel workbooks."""

import datetime

import pytest
import xlsxwriter

from tests.featurestore.stores import read_table_columns
from zoo_featurestore.dataset.table import LABEL
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import locate, workbook
from zoo_featurestore.readers.schema import FileSpec


def write_workbook(path, sheets, first_row=0, first_column=0):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(first_row + index, first_column, row)


@pytest.mark.parametrize(("first_row", "first_column"), [(0, 0), (2, 3)])
def test_workbook_gives_the_cells_of_its_csv_export(tmp_path, first_row, first_column):
    rows = [
        ["Clicks, by day"],
        [],
        ["when", "home\ncity", "brand", "price", "y"],
        [datetime.datetime(2024, 3, 5, 10), '5" tv', 7069, 1.234, True],
        [],
        [datetime.date(2024, 3, 6), "007", None, None, 0],
    ]
    write_workbook(tmp_path / "a.xlsx", {"Notes": [["Exported in March"]], "Rows": rows}, first_row, first_column)
    assert read_table_columns(tmp_path, train="a.xlsx", label="y", time="when", numeric="price") == {
        "when": [1709632800, 1709683200],
        "home_city": ['5" tv', "007"],
        "brand": ["7069", ""],
        "price": [1.234, None],
        LABEL: [1, 0],
    }
    (source,) = locate.open_sources("a.xlsx", tmp_path, FileSpec(), ["y"])
    assert source.locate_row(1).endswith(f"sheet 'Rows', row {first_row + 6}")


def test_workbook_mixes_numbers_with_text_that_has_a_decimal_comma(tmp_path):
    write_workbook(tmp_path / "a.xlsx", {"Rows": [["price", "y"], [1.234, 0], ["1.234,5", 1], ["1.234", 0]]})
    assert read_table_columns(tmp_path, train="a.xlsx", label="y", numeric="price")["price"] == [1.234, 1234.5, 1234]


def test_workbook_with_two_matching_sheets_needs_the_sheet_key(tmp_path):
    write_workbook(tmp_path / "a.xlsx", {month: [["ad", "y"], [month, 0], ["b", 1]] for month in ("Jan", "Feb")})
    with pytest.raises(UserError, match=r"several sheets.*'Jan', 'Feb'.*Set sheet"):
        read_table_columns(tmp_path, train="a.xlsx", label="y")
    with pytest.raises(UserError, match="no sheet 'Mar'"):
        read_table_columns(tmp_path, train="a.xlsx", label="y", sheet="Mar")
    assert read_table_columns(tmp_path, train="a.xlsx", label="y", sheet="Feb")["ad"] == ["Feb", "b"]


def test_workbook_past_a_limit_is_refused(tmp_path, monkeypatch):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "y")
        sheet.write("XFD9000", 1)
    with pytest.raises(UserError, match="extends to XFD9000"):
        read_table_columns(tmp_path, train="a.xlsx", label="y")
    monkeypatch.setattr(workbook, "MAX_UNCOMPRESSED_BYTES", 100)
    with pytest.raises(UserError, match="the limit for a workbook"):
        read_table_columns(tmp_path, train="a.xlsx", label="y")
