"""The provenance of a layout's features."""

from zoo.core.inputs import Layout


def test_layout_sums_importance_by_source_column():
    sources = {"tags=a x b": "tags", "curve of price": "price"}
    layout = Layout(("utm=source", "site", *sources), (2, 2, 2, 2), numbers=("price",), sources=sources)
    importance = {"utm=source": 1, "tags=a x b": 2, "curve of price": 4, "price": 8, "site x utm=source": 16}
    assert layout.sum_by_source_column(importance) == {"utm=source": 17, "tags": 2, "price": 12, "site": 16}
