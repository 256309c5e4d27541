"""The `[validation]` table of a recipe."""

from typing import Literal, Self

from pydantic import Field, model_validator

from zoo_featurestore.settings import Settings


class ValidationSpec(Settings):
    """Selects at most one validation scheme, and the `metric` for early stopping."""

    last_periods: int | None = Field(None, ge=1)
    windows: int | None = Field(None, ge=1, le=50, description="Expanding windows, each fitted on earlier rows.")
    folds: int | None = Field(None, ge=2, le=50)
    spans: int | None = Field(None, ge=2, le=50, description="Hold out each of this many runs of periods in turn.")
    holdout: float | None = Field(None, ge=0.05, le=0.95, description="The share of rows, or of groups, held out.")
    metric: Literal["logloss", "auc"] = "logloss"

    @model_validator(mode="after")
    def _check_single_scheme(self) -> Self:
        schemes = (self.last_periods, self.windows, self.folds, self.spans, self.holdout)
        if sum(scheme is not None for scheme in schemes) > 1:
            raise ValueError("give only one of last_periods, windows, folds, spans and holdout")
        return self
