"""The result of the commands that produce runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.evaluation.judgement import Judgement, Promotion
from zoo.evaluation.leakage import describe_leakage
from zoo.scoring.run_checks import check_test_rows
from zoo.warning_categories import LeakageWarning, emit_warnings
from zoo.workspace.output import write_table
from zoo.workspace.session import Workspace
from zoo_featurestore.errors import UserError


@dataclass(frozen=True)
class Result:
    """The `runs` of a command, the `final` one among them, and `warnings` about a near-perfect validation score.

    With a gate, `judgement` is the comparison on the held-out period. `promotion` is set if an alias was moved.
    """

    final: Run
    runs: list[Run]
    warnings: Sequence[str] = ()
    judgement: Judgement | None = None
    promotion: Promotion | None = None

    @property
    def passed(self) -> bool:
        """Whether every gate passed, or there is none."""
        return self.judgement is None or self.judgement.passed

    def predictions(self) -> pa.Table:
        """Return the final run's ids and probabilities for the test rows. Drift issues an `InputWarning`."""
        if "test" not in self.final.scores():
            raise UserError("The run has no test rows. Set data.test, or use predict.")
        emit_warnings(check_test_rows(self.final))
        return pa.concat_tables(map(pa.table, self.final.iter_test_predictions()))


def create_result(workspace: Workspace, final: Run, runs: list[Run], output_path: Path | None) -> Result:
    """Check the validation scores of `runs`, and write the test predictions of `final` to `output_path` if given."""
    result = Result(final, runs, describe_leakage(runs))
    emit_warnings(result.warnings, LeakageWarning)
    if output_path:
        emit_warnings(check_test_rows(final))
        id_columns = StoredModel.from_directory(final.model).id_columns
        write_table(final.iter_test_predictions(), output_path, id_columns)
        workspace.log_message(f"Wrote the probabilities of {final.name} to {output_path}.")
    return result
