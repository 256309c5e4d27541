"""Generated `Fields` rows with known effects, for the tests of `ftrl`, `ftrl_batch` and `ffm`."""

import numpy as np
from hypothesis import strategies as st

from zoo.kernels import aligned
from zoo.plugin import Fields, Input, Layout, Ragged


def generate_field_rows(row_count, sizes=(4, 9, 30, 200, 6), multi=0, seed=0, bias=-1.0):
    """Return the layout, rows and labels. The first two fields interact; the last `multi` may repeat a level."""
    rng = np.random.default_rng(seed)
    layout = Layout(tuple(f"f{field}" for field in range(len(sizes))), tuple(sizes), multi)
    levels = (rng.random((row_count, len(sizes))) ** 2 * sizes + layout.offsets[:-1]).astype(np.int32)
    main_effects = rng.normal(0, 0.9 / len(sizes) ** 0.5, layout.levels)
    factors = np.resize([-1, 1], layout.levels)
    logits = bias + main_effects[levels].sum(axis=1) + factors[levels[:, :2]].prod(axis=1)
    label = rng.random(row_count) < 1 / (1 + np.exp(-logits))
    label[:2] = True, False
    single_count = len(sizes) - multi
    multi_valued = []
    for field in range(single_count, len(sizes)):
        lengths = rng.integers(0, 4, row_count)
        entry_levels = rng.integers(*layout.offsets[field : field + 2], lengths.sum(), np.int32)
        values = rng.uniform(0.5, 2, len(entry_levels)).astype(np.float32)
        multi_valued.append(Ragged.from_lengths(lengths, entry_levels, values))
    return layout, Fields(levels[:, :single_count].copy(), tuple(multi_valued)), label


@st.composite
def draw_row_shapes(draw):
    """Draw keyword arguments for `generate_field_rows`."""
    sizes = draw(st.lists(st.integers(1, 6), min_size=1, max_size=19))
    return {"sizes": sizes, "multi": draw(st.integers(0, min(len(sizes), 5))), "seed": draw(st.integers(0, 99))}


def get_row_entries(x, row):
    """Return the (level, value) pairs of `row`, for each field of `x`."""
    single_valued = [[(level, 1.0)] for level in x.levels[row]]
    multi_valued = [field[row : row + 1] for field in x.multi]
    return single_valued + [list(zip(field.levels, field.values.tolist(), strict=True)) for field in multi_valued]


def generate_uneven_weights(row_count):
    """Return `row_count` weights, of which about a quarter are 0."""
    weight = np.random.default_rng(1).choice([0, 0.5, 1, 3], row_count)
    weight[:2] = 1
    return weight


def fit_model(model_class, layout, data, seed=0, **params):
    """Return the model after all its steps on `data`, and the value that the last step yielded."""
    model = model_class(model_class.Params(**params), layout, seed)
    *_, predictions = model.fit(data, range(model.params.steps))
    return model, predictions


def copy_through_state(model, resumable):
    """Return a new model restored from the state of `model`, with the checkpoint arrays only if `resumable`."""
    state = {}
    for name, array in model.state().items():
        if resumable or not name.startswith("_"):
            state[name] = aligned(array.shape, array.dtype)
            state[name][...] = array
    copy = type(model)(model.params, model.layout, model.seed)
    copy.restore(state)
    return copy


def serialize_state(model):
    """Return the bytes of each state array of `model`."""
    return {name: array.tobytes() for name, array in model.state().items()}


def compute_log_loss(probability, label):
    """Return the mean log loss of `probability` for the boolean `label`."""
    return -np.log(np.where(label, probability, 1 - probability)).mean()


def compute_validation_loss(model_class, layout, x, label, training_count, **params):
    """Train on the first `training_count` rows, and return the log loss of the others."""
    model, _ = fit_model(model_class, layout, Input.from_arrays(x[:training_count], label[:training_count]), **params)
    return compute_log_loss(model.predict(x[training_count:]), label[training_count:])
