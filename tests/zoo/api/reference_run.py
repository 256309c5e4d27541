"""An uninterrupted run of the shared click recipe, for other runs to be compared with."""

from dataclasses import dataclass
from pathlib import Path

import zoo
from tests.zoo.logs import get_prediction_bytes, write_click_dataset


@dataclass(frozen=True)
class ReferenceRun:
    recipe: Path
    options: dict
    result: zoo.Result

    @classmethod
    def from_generated_data(cls, directory, row_count, **options):
        recipe = write_click_dataset(directory, row_count)
        workspace_options = {"workspace": recipe.with_name("w"), "quiet": True}
        result = zoo.run(recipe, output=recipe.with_name("out.csv"), **workspace_options, **options)
        return cls(recipe, workspace_options, result)

    def assert_same_predictions(self, runs):
        assert get_prediction_bytes(zoo.Result(self.result.final, runs)) == get_prediction_bytes(self.result)
