"""Describes the fitted features of a store as a `StoredPipeline`."""

from collections.abc import Iterable, Mapping, Sequence

from zoo_featurestore.dataset.split import Split
from zoo_featurestore.features.base import Feature
from zoo_featurestore.graph.store import FeatureStore
from zoo_featurestore.graph.stored_pipeline import StoredPipeline, StoredStep
from zoo_featurestore.storage.array_file import Pack


def describe_pipeline(
    store: FeatureStore, columns: Iterable[str], split: Split, kinds: Mapping[str, type]
) -> StoredPipeline:
    """Return the pipeline that computes `columns` as `store` fitted them on `split`.

    `kinds` maps each stored kind name to its class. Files have their names in the cache.
    """
    split = split.without_test_rows()
    output_columns = list(columns)
    kind_names = {kind: name for name, kind in kinds.items()}
    steps: dict[str, StoredStep] = {}

    def add_producers(names: Iterable[str]) -> None:
        for name in store.find_producers(names):
            if name not in steps:
                feature = store.features[name]
                inputs = feature.resolve_inputs(store, split)
                add_producers(inputs)
                state = store.load_state(name, split)
                steps[name] = describe_step(store, split, kind_names[type(feature)], feature, state, inputs)

    add_producers(output_columns)
    used_columns = {*output_columns, *(column for step in steps.values() for column in step.input_producers)}
    raw_columns = sorted(name for name in used_columns if not store.find_producer(name))
    return StoredPipeline(store.table.files.state.path.name, split.file.path.name, raw_columns, steps)


def describe_step(
    store: FeatureStore, split: Split, kind: str, feature: Feature, state: Pack, inputs: Sequence[str]
) -> StoredStep:
    """Return the step for `feature`, of the stored `kind`, which was fitted to `state` from `inputs` on `split`."""
    input_columns = store.load_columns(inputs, split.without_test_rows())
    return StoredStep(
        kind=kind,
        parameters=feature.model_dump(mode="json"),
        state_file=state.path.name,
        input_producers={column: store.find_producer(column) for column in input_columns},
        dependencies=store.find_producers(inputs),
        requires_history=feature.requires_history,
        per_split=feature.per_split,
    )
