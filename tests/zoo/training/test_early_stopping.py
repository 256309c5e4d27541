"""The early stopping rule."""

import pytest

from zoo.training.early_stopping import EarlyStopping, TrainingProgress


@pytest.mark.parametrize(("patience", "expected_steps"), [(0, (7, 7)), (1, (2, 3)), (2, (4, 6)), (3, (7, 7))])
def test_early_stopping_keeps_the_first_lowest_loss_and_stops_after_patience_steps(patience, expected_steps):
    early_stopping = EarlyStopping(patience)
    progress = TrainingProgress()
    for loss in [0.5, 0.4, 0.4, 0.3, 0.35, 0.3, 0.2]:
        progress.step_count += 1
        progress.losses.append(loss)
        if early_stopping.is_best_step(progress):
            progress.best_step = progress.step_count
        if early_stopping.should_stop(progress):
            break
    assert (progress.best_step, progress.step_count) == expected_steps
