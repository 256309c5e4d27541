"""The encoder of event bags."""

import numpy as np
import pytest

import zoo
from tests.featurestore.event_logs import (
    DAY,
    LOG,
    START,
    generate_log,
    generate_rows,
    open_event_store,
    select_matching_events,
)
from zoo.core.model import ModelParams
from zoo.encoding.bags import BagEncoder
from zoo_featurestore.dataset.split import create_split
from zoo_featurestore.events import index as index_module
from zoo_featurestore.features.base import Part
from zoo_featurestore.features.events.bag import Bag

CUTOFF = START + 50 * DAY


def encode_bags(directory, rows, log, as_of, min_count=1, **definition):
    bag = Bag.parse({"events": LOG | as_of, "by": ["user", "shop"]} | definition, "bag")
    store = open_event_store(directory, rows, log, {"bag": bag}, as_of)
    split = create_split(store.table, None, None, 0)
    encoder = BagEncoder.from_columns(["bag"], ModelParams(min_count=min_count), store, split)
    states = {
        name: store.load_state(name, split)
        for name in store.resolve_order([store.add_internal_feature("the input", encoder)])
    }
    columns = store.load_columns(encoder.of, split)
    encoding = encoder.load_encoding(states["the input"], states)
    part = Part({name: column[0] for name, column in columns.items()}, lambda name: columns[name].load_dictionary())
    return encoding.layout, encoding.encode(part)


@pytest.mark.parametrize("as_of", [{"cutoff": str(CUTOFF)}, {"row_time": "now"}])
def test_bag_holds_the_earlier_events_and_flags_the_second_key(tmp_path, monkeypatch, as_of):
    monkeypatch.setattr(index_module, "EVENTS_PER_BLOCK", 200)
    log = generate_log(1)
    rows = generate_rows(1, 60)
    layout, bags = encode_bags(tmp_path, rows, log, as_of)
    assert layout.names[:3] == ("shop", "did", "item") and layout.numbers == ("paid",)
    levels = set()
    numbers = []
    for index, row in rows.iterrows():
        user_events = select_matching_events(
            log, row, ["user"], CUTOFF if "cutoff" in as_of else row["now"]
        ).sort_values("at", kind="stable")
        bag = slice(bags.first[index], bags.last[index])
        assert (bags.levels[bag, 0] == bags.match[index]).tolist() == (user_events["shop"] == row["shop"]).tolist()
        levels |= set(zip(user_events["item"], bags.levels[bag, 2], strict=True))
        numbers += zip(user_events["paid"], bags.numbers[bag, 0], strict=True)
    assert len(levels) == len(dict(levels)) == len({level for _, level in levels}) == log["item"].nunique()
    paid, scaled = np.array(numbers).T
    assert not scaled[np.isnan(paid)].any()
    scaled = scaled[~np.isnan(paid)]
    paid = paid[~np.isnan(paid)]
    assert np.corrcoef(np.sign(paid) * np.log1p(abs(paid)), scaled)[0, 1] == pytest.approx(1)
    assert bags.numbers[bags.numbers != 0].std() == pytest.approx(1, abs=1e-3)
    assert len(bags.levels) <= len(log) < (bags.last - bags.first).sum()


def test_bag_merges_rare_categories_except_the_second_key(tmp_path):
    log = generate_log(2)
    rows = generate_rows(2)
    layout, bags = encode_bags(tmp_path, rows, log, {"cutoff": "end"}, min_count=10_000, of=["item"])
    assert layout.names == ("shop", "item", "days ago") and layout.sizes[1:] == (1, 1)
    assert len(set(bags.levels[:, 0])) == log["shop"].nunique()


def test_mifm_without_a_bag_is_refused(tmp_path):
    recipe = {"data": {"train": generate_rows(0, 200)[["shop", "y"]], "label": "y"}}
    with pytest.raises(zoo.UserError, match=r"bag of events.*\[events.NAME\]"):
        zoo.train(recipe, "mifm", workspace=tmp_path, quiet=True)
