"""The built-in feature kinds."""

from zoo_featurestore.features.base import Feature
from zoo_featurestore.features.counts import Count, Mean, Rare, Since, Unique
from zoo_featurestore.features.crosses import Crosses
from zoo_featurestore.features.parsed_values import Elapsed, Ordinal
from zoo_featurestore.features.rowwise import Bins, Block, Clock, Sql
from zoo_featurestore.features.seen import Seen
from zoo_featurestore.features.segments import Segments
from zoo_featurestore.features.target_encoding import History, Likelihood

KINDS: dict[str, type[Feature]] = {
    "sql": Sql,
    "block": Block,
    "crosses": Crosses,
    "segments": Segments,
    "bins": Bins,
    "clock": Clock,
    "elapsed": Elapsed,
    "ordinal": Ordinal,
    "count": Count,
    "unique": Unique,
    "mean": Mean,
    "since": Since,
    "rare": Rare,
    "seen": Seen,
    "likelihood": Likelihood,
    "history": History,
}
