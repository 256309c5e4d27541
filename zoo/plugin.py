"""The public plugin API. Compiled code also uses `zoo.kernels` and `zoo.vectors`.

The names for feature kinds and stored states are imported lazily, because they import DuckDB and Numba.
"""

from zoo.core.hooks import hook
from zoo.core.inputs import Bags, Binned, Fields, Layout, Partition, Sparse
from zoo.core.model import Ensemble, Model, ModelParams, ParentFit, Range, SortedParams, State
from zoo.core.partitioned_input import Input
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.errors import UserError
from zoo_featurestore.settings import Name, Names, Settings
lazy from zoo_featurestore.features.base import Feature, Lookup, Part, Rows
lazy from zoo_featurestore.features.windowed import Sums, Window, Windowed
lazy from zoo_featurestore.storage.array_checks import check_array, check_offsets, require_stored
lazy from zoo_featurestore.storage.array_file import Pack

__all__ = [
    "Bags",
    "Binned",
    "Ensemble",
    "Feature",
    "Fields",
    "Input",
    "Layout",
    "Lookup",
    "Model",
    "ModelParams",
    "Name",
    "Names",
    "Pack",
    "ParentFit",
    "Part",
    "Partition",
    "Ragged",
    "Range",
    "Rows",
    "Settings",
    "SortedParams",
    "Sparse",
    "State",
    "Sums",
    "UserError",
    "Window",
    "Windowed",
    "check_array",
    "check_offsets",
    "hook",
    "require_stored",
]
