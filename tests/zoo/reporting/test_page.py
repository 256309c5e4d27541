"""The content, escaping and rendering of HTML pages."""

import html
import re
import shutil

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_score, recall_score

import zoo
from tests.zoo.report_runs import HTML_INJECTION, LATER, TRAIN, read_held_out_scores


def test_threshold_table_matches_scikit_learn(runs, report):
    section = report.path.read_text().partition('id="thresholds"')[2].partition("</section>")[0]
    lines = [re.findall(r"<td[^>]*>([\d.]+)", line.replace(",", "")) for line in section.split("<tr>")[2:]]
    assert len(lines) > 6
    for threshold, *printed in lines:
        flagged = read_held_out_scores(runs["ensemble"]) >= float(threshold)
        expected = [flagged.mean(), precision_score(TRAIN["click"], flagged), recall_score(TRAIN["click"], flagged)]
        np.testing.assert_allclose(np.array(printed[:3], float) / 100, expected, atol=5.1e-4)
        _, false_positives, false_negatives, true_positives = confusion_matrix(TRAIN["click"], flagged).ravel()
        assert list(map(int, printed[-4:])) == [flagged.sum(), true_positives, false_positives, false_negatives]


def test_page_has_every_section_and_escapes_text(report):
    text = report.path.read_text()
    sections = (
        "Leaderboard, Normalized entropy, Curves, Thresholds, Periods, Positive rate, Segments, Learning curves, "
        "Importance, Agreement, Drift, Runs"
    )
    assert ", ".join(re.findall("<h2>(.*?)</h2>", text)) == sections
    assert "field pairs" in text
    assert "Predicts the probability of click, for each row." in text.partition("<h2>")[0]
    assert html.escape(HTML_INJECTION) in text
    assert not re.search(r"<script|<img|https?:|\bnan\b", text)


def test_pages_open_in_browser_without_errors_or_requests(runs, report, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    zoo.evaluate(
        runs[HTML_INJECTION], LATER, against=runs["lr"], gate="better", output=tmp_path / "later.html", quiet=True
    )
    browser_messages = []
    requested_urls = []
    paths = [report.path, tmp_path / "later.html"]
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 420, "height": 800})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: browser_messages.append(str(message)))
        page.on("request", lambda request: requested_urls.append(request.url))
        for path in paths:
            page.goto(path.as_uri())
            assert page.locator("svg.plot").count() >= 6
            assert HTML_INJECTION[:30] in page.inner_text("#leaderboard")
            assert page.evaluate("document.documentElement.scrollWidth") == 420
    assert (browser_messages, requested_urls) == ([], [path.as_uri() for path in paths])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_page_is_finite_for_two_rows_and_all_zero_predictions(runs, tmp_path):
    rows = LATER.drop_duplicates("click")
    external = {"p": [0, 0]}
    zoo.evaluate(runs["lr"], rows, against=external, output=tmp_path / "page.html", quiet=True)
    text = (tmp_path / "page.html").read_text()
    assert "every estimate here is imprecise" in text
    assert not re.search(r"\b(nan|inf)\b", text)
