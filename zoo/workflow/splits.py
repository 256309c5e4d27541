"""The splits of a recipe's table, each built when it is first needed."""

from functools import cached_property

from zoo.config.validation import ValidationSpec
from zoo.workflow.validation import Validation
from zoo_featurestore.dataset.split import Split, attach_test_rows, create_split
from zoo_featurestore.dataset.table import Table


class ProjectSplits:
    """The validation, final and scoring splits of `table`. Only the scoring split depends on the test file."""

    def __init__(self, table: Table, validation_spec: ValidationSpec, seed: int) -> None:
        self.seed = seed
        self._table = table
        self._validation_spec = validation_spec

    @cached_property
    def validation(self) -> Validation:
        """The validation splits and their held-out rows."""
        return Validation.from_table(self._table, self._validation_spec, self.seed)

    @cached_property
    def final(self) -> Split:
        """The split of a refit, which trains on every labelled row."""
        return create_split(self._table, "final", None, self.seed)

    @cached_property
    def scoring(self) -> Split:
        """The final split, with the test rows as its prediction rows."""
        return attach_test_rows(self._table, self.final)
