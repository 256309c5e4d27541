"""Point-in-time features of event logs, and the registry of their kinds and of the side-table kinds."""

from zoo_featurestore.events.schema import EventsSpec, TableSpec
from zoo_featurestore.features.base import Feature
from zoo_featurestore.features.events.activity import Activity
from zoo_featurestore.features.events.bag import Bag
from zoo_featurestore.features.events.rfm import Rfm
from zoo_featurestore.features.events.similar import Similar
from zoo_featurestore.features.events.timeline import Timeline
from zoo_featurestore.features.events.visited import Favourite, Visited
from zoo_featurestore.features.joins import SideColumn, SideTable, create_table_features

__all__ = ["KINDS", "EventsSpec", "TableSpec", "create_table_features"]

KINDS: dict[str, type[Feature]] = {
    "activity": Activity,
    "rfm": Rfm,
    "visited": Visited,
    "favourite": Favourite,
    "similar": Similar,
    "bag": Bag,
    # Internal dependencies of the kinds above and of `[tables]`. The names are part of the stored format.
    "event timeline": Timeline,
    "side table": SideTable,
    "side column": SideColumn,
}
