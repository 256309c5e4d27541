"""The `segments` kind, which trains one model per segment in a single fit."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from zoo_featurestore.features.base import Feature, Lookup, Part
from zoo_featurestore.settings import Name, Names
from zoo_featurestore.storage.array_file import Pack


class Segments(Feature):
    """Each column of `of`, with separate levels for each value of `by`.

    A model that has weights per level, and reads only these columns, shares only its bias and each
    column's rare level between segments.
    """

    multi_output: ClassVar[bool] = True
    reads_text: ClassVar[bool] = False
    by: Name
    of: Names = Field(min_length=1)

    def inputs(self) -> Sequence[str]:
        """Return `by` and `of`."""
        return [self.by, *self.of]

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that pairs each column of `of` with `by`."""

        def cross_with_segment(part: Part) -> dict[str, np.ndarray]:
            segment = part.of_type(self.by, "level")
            return {name: np.column_stack([segment, part.of_type(name, "level")]) for name in self.of}

        return cross_with_segment
