"""A model's probability as a feature. A training row gets it from a fit that was not trained on that row."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from zoo.artifacts.fit_record import FitRecord
from zoo.artifacts.model_config import create_predictor
from zoo_featurestore.dataset.split import PREDICT, Split, create_inner_split
from zoo_featurestore.features.base import Feature, Lookup, Rows
from zoo_featurestore.features.context import DataContext
from zoo_featurestore.storage.array_file import Pack
lazy from zoo.training.loader import PartitionLoader
lazy from zoo.training.spec import FitSpec
lazy from zoo.training.trainer import Trainer
lazy from zoo.workflow.fits import FitStore


def get_fit_store(data: DataContext | None) -> FitStore:
    """Return the fit store that the project registered in `data`. It exists in training, and not in scoring."""
    assert data is not None
    return data.services[FitStore]


class ModelOutput(Feature):
    """The cross-fitted probability of one of the recipe's models, trained without early stopping."""

    reads_text: ClassVar[bool] = False
    model: str
    folds: int = Field(3, ge=2, le=20)
    of: tuple[str, ...] = Field((), description="Set automatically: the columns that the model reads.")
    sorted: bool = Field(False, description="Set automatically: whether the model has sort_by.")

    def inputs(self) -> Sequence[str]:
        """Return the columns that the model requires."""
        return self.of

    @property
    def per_split(self) -> bool:
        """True, because the model is trained on labels."""
        return True

    @property
    def requires_history(self) -> bool:
        """Whether new rows are scored in a sorted pass with the training rows."""
        return self.sorted

    def describe_external_inputs(self, data: DataContext) -> object:
        """Return the cache key of the model."""
        return get_fit_store(data).compute_model_key(self.model)

    def list_fit_specs(self, fits: FitStore, split: Split) -> list[FitSpec]:
        """Return the fit on all training rows of `split`, then one fit for each inner fold of those rows."""
        split = split.without_test_rows()
        step_count = fits.recipe.models[self.model].params.steps
        inner_splits = (create_inner_split(fits.store.table, split, fold, self.folds) for fold in range(self.folds))
        return [FitSpec(self.model, fit_split, step_count) for fit_split in (split, *inner_splits)]

    def resolve_inputs(self, data: DataContext, split: Split) -> Sequence[str]:
        """Train the fits for `split`, and return what scoring with the first of them reads."""
        fits = get_fit_store(data)
        specs = self.list_fit_specs(fits, split)
        for spec in specs:
            fits.fetch_scores(spec)
        return fits.list_scoring_inputs(specs[0])

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Return the state of the fit on all training rows of `rows`, and store its record."""
        assert rows.split
        fits = get_fit_store(rows.data)
        stored_fit = fits.fetch_fit(self.list_fit_specs(fits, rows.split)[0])
        rows.state.meta |= stored_fit.record.serialize()
        return stored_fit.file

    def compute_partitions(self, rows: Rows) -> Iterator[np.ndarray]:
        """Yield the out-of-fold probabilities of each partition of `rows`; NaN for an unused row."""
        assert rows.split
        fits = get_fit_store(rows.data)
        specs = self.list_fit_specs(fits, rows.split)
        score_chunks = [fits.fetch_scores(spec).iter_chunks("scores") for spec in specs]
        for index in rows.partitions:
            values = np.full(len(rows.split.read_roles(index)), np.nan)
            for spec, chunks in zip(specs, score_chunks, strict=True):
                is_predicted = spec.split.read_roles(index) == PREDICT
                if is_predicted.any():
                    values[is_predicted] = next(chunks)
            yield values

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the predictor of the fit in `state`. `implied` holds the state of its encoder."""
        return create_predictor(state, implied)

    def replay_history(self, rows: Rows, state: Pack, partitions: range) -> Iterator[np.ndarray]:
        """Repeat the sorted pass of the fit in `state` over `rows`, and yield the new rows' probabilities."""
        assert rows.split
        record = FitRecord.from_file(state)
        config = record.model_config
        columns = {name: rows.columns[name] for name in config.encoder_params["of"]}
        encoding = config.open_encoding(rows.dependency_states)
        loader = PartitionLoader(columns, encoding, rows.split, config.keep_negatives)
        sort_columns = [rows.columns[name] for name in config.sort_by]
        trainer = Trainer(config, loader, sort_columns, record.step_count, rows.runtime, rows.temporary_directory)
        progress = trainer.train_model(rows.reserved_bytes, f"replaying {self.model}")
        return iter(progress.best_scores or ())
