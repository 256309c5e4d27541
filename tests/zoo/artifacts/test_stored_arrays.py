"""Models, encoders and feature kinds refuse stored arrays that their kernels could not read safely."""

import numpy as np
import pytest

from tests.zoo.logs import generate_click_log
from zoo.config.recipe import Recipe
from zoo.training.spec import FitSpec
from zoo.workflow.project import Project
from zoo.workspace.session import open_workspace
from zoo_featurestore.storage.array_file import CorruptFileError, PackWriter
from zoo_plugins.trees.records import CHILD, FEATURE

MODELS = {
    "ftrl": {},
    "ffm": {"epochs": 1},
    "gbrt": {"trees": 3},
    "rf": {"trees": 3},
    "lr": {"iterations": 2, "knots": 4},
}
FEATURES = {
    "rows": {"kind": "count", "by": "site"},
    "average": {"kind": "mean", "by": "site", "of": "price"},
    "sites": {"kind": "seen", "by": "user", "of": "site"},
}
VARIABLE_LENGTH = ("code_counts", "cuts", "value_scales")  # valid at any length


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    data = {"label": "click", "id": "id", "time": "when", "numeric": ["price"], "multi": {"tags": " "}}
    recipe = {"data": data | {"train": generate_click_log(600)}, "features": FEATURES, "models": MODELS}
    with open_workspace({"workspace": tmp_path_factory.mktemp("workspace"), "quiet": True}) as workspace:
        yield Project(Recipe.load(recipe), workspace)


def corrupt_array(name, array):
    """Yield versions of `array` with another dtype, rank or length."""
    yield array.astype(np.complex64)
    yield array[None]
    if len(array) and name not in VARIABLE_LENGTH:
        yield array[:-1]


def corrupt_pack(pack, directory):
    """Yield copies of `pack`, each with the first chunk of one array corrupted."""
    for target in (name for name in pack if "dictionary/" not in name):
        for corrupted in corrupt_array(target, pack.read_chunk(target, 0)):
            with PackWriter(directory) as writer:
                writer.meta = pack.meta
                for name in pack:
                    for index, chunk in enumerate(pack.iter_chunks(name)):
                        writer.add(name, corrupted if (name, index) == (target, 0) else chunk)
                yield writer.open_unpublished()


def build_model(project, name):
    spec = FitSpec(name, project.final_split, step_count=1)
    model = project.fits.create_model_config(spec).create_model(project.fits.create_loader(spec).encoding.layout)
    return model, project.fits.fetch_fit(spec).file.read_prefixed("model/")


@pytest.mark.parametrize("name", MODELS)
def test_model_refuses_arrays_of_the_wrong_dtype_or_shape(project, name):
    model, state = build_model(project, name)
    model.restore(state)
    for key, array in state.items():
        for corrupted in corrupt_array(key, array):
            with pytest.raises(CorruptFileError):
                model.restore(state | {key: corrupted})


@pytest.mark.parametrize(
    ("node", "column", "value"),
    [(1, CHILD, 1), (2, CHILD, 1), (0, CHILD, -1), (0, CHILD, 2**31 - 1), (0, FEATURE, -1), (0, FEATURE, 10**6)],
)
def test_forest_refuses_cycles_and_indexes_out_of_range(project, node, column, value):
    model, state = build_model(project, "gbrt")
    state["nodes"][node, column] = value
    with pytest.raises(CorruptFileError):
        model.restore(state)


@pytest.mark.parametrize("name", ["ftrl", "gbrt", "lr"])
def test_encoder_refuses_arrays_of_the_wrong_dtype_or_shape(project, tmp_path, name):
    encoder_name = project.fits.create_model_config(FitSpec(name, project.final_split, step_count=1)).encoder_name
    for pack in corrupt_pack(project.store.load_state(encoder_name, project.final_split), tmp_path):
        with pytest.raises(CorruptFileError):
            project.store.features[encoder_name].load_encoding(pack, {})


@pytest.mark.parametrize("name", FEATURES)
def test_feature_refuses_arrays_of_the_wrong_dtype_or_shape(project, tmp_path, name):
    for pack in corrupt_pack(project.store.load_state(name, project.final_split), tmp_path):
        with pytest.raises(CorruptFileError):
            project.store.features[name].lookup(pack, {})
