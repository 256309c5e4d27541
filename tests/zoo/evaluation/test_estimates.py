"""Metrics, intervals and segments, compared with scikit-learn, pandas and a plain bootstrap."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import zoo
from tests.zoo.logs import generate_click_log
from tests.zoo.report_runs import DATA, HTML_INJECTION, LATER, TRAIN, read_held_out_scores, train_runs
from zoo.metrics import compute_row_losses


def test_intervals_match_plain_paired_bootstrap(runs, report):
    reference, *baselines = report.judgement.standings
    assert [standing.name for standing in baselines] == [HTML_INJECTION, "ffm", "lr", "(constant)"]
    label = TRAIN["click"].to_numpy()
    first = read_held_out_scores(runs["ensemble"])
    second = read_held_out_scores(runs["lr"])
    resamples = np.random.default_rng(3).integers(6000, size=(300, 6000))
    losses = [compute_row_losses(scores, label)[resamples].mean(axis=1) for scores in (first, second)]
    aucs = [np.array([roc_auc_score(label[rows], scores[rows]) for rows in resamples]) for scores in (first, second)]
    assert reference.logloss.value == pytest.approx(log_loss(label, first))
    assert baselines[2].auc.value == pytest.approx(roc_auc_score(label, second))
    pairs = [(reference.logloss, losses[0]), (baselines[2].logloss_difference, losses[1] - losses[0])]
    for interval, resampled in [*pairs, (reference.auc, aucs[0]), (baselines[2].auc_difference, aucs[1] - aucs[0])]:
        np.testing.assert_allclose(
            [interval.low, interval.high], np.quantile(resampled, [0.025, 0.975]), atol=resampled.std() / 2
        )


def test_bootstrap_resamples_whole_groups(tmp_path):
    copies = generate_click_log(500).rename(columns={"id": "visit"}).loc[np.arange(500).repeat(9)]
    widths = []
    for group in ({}, {"group": "visit"}):
        recipe = {"data": {"label": "click", "categorical": ["ad"], **group}, "models": {"ftrl": {}}}
        run = zoo.run(recipe, train=copies, workspace=tmp_path, quiet=True).final
        for judgement in (
            zoo.report(run, output=tmp_path / "page.html", quiet=True),
            zoo.evaluate(run, copies, quiet=True),
        ):
            widths.append(np.ptp(judgement.standings[0].logloss))
    np.testing.assert_allclose(np.divide(widths[2:], widths[:2]), 3, rtol=0.2)


def test_segments_match_pandas(runs, report):
    scores = read_held_out_scores(runs["ensemble"])
    frame = TRAIN.assign(score=scores, loss=compute_row_losses(scores, TRAIN["click"]))
    actual = {
        segment.level: [segment.rows, segment.observed, segment.predicted, segment.logloss.value]
        for segment in report.judgement.segments
        if segment.column == "ad"
    }
    assert len(actual) == 8
    for level, group in frame.groupby("ad"):
        np.testing.assert_allclose(actual[level], [len(group), *group[["click", "score", "loss"]].mean()])


def test_report_refuses_runs_with_different_held_out_rows(runs, tmp_path):
    (other,) = train_runs(tmp_path, TRAIN[:900], models={"models": {"ftrl": {}}})
    with pytest.raises(zoo.UserError, match="validated on different rows"):
        zoo.report([runs["lr"], other], output=tmp_path / "page.html")


def test_evaluate_applies_filter_weights_and_negative_rate(tmp_path):
    data = DATA | {"where": "site != 's1'", "weight": "w", "negative_rate": 0.5}
    (run,) = train_runs(tmp_path, TRAIN.assign(w=1), data, {"models": {"ftrl": {}}})
    later = LATER.assign(w=np.arange(3000) % 3)
    judgement = zoo.evaluate(run, later, negative_rate=0.5, quiet=True)
    filtered = later[later["site"] != "s1"]
    scores = zoo.load(run).predict(filtered)
    weight = filtered["w"] * (2 - filtered["click"])
    assert judgement.rows == len(filtered)
    assert judgement.standings[0].logloss.value == pytest.approx(
        log_loss(filtered["click"], scores, sample_weight=weight)
    )
    assert judgement.standings[0].auc.value == pytest.approx(
        roc_auc_score(filtered["click"], scores, sample_weight=weight)
    )


def test_evaluate_reports_only_shifted_segments(runs):
    assert not zoo.evaluate(runs["ensemble"], LATER, quiet=True).moved
    flipped = LATER.assign(click=np.where(LATER["ad"] == "5", 1 - LATER["click"], LATER["click"]))
    baseline, current = zoo.evaluate(runs["ensemble"], flipped, quiet=True).moved[0]
    assert (current.column, current.level) == ("ad", "5")
    assert current.logloss.value > 1.5 * baseline.logloss.value
