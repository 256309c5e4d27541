"""A server follows its event log."""

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.zoo.api.test_current_events import AS_OF, ORDERS, START, TRAINING_END, run_recipe
from tests.zoo.serving.server_process import run_server


@pytest.mark.filterwarnings("ignore::zoo.InputWarning")
def test_watch_loads_replaced_event_log(tmp_path):
    generator = np.random.default_rng(1)
    train = pd.DataFrame({"customer": generator.choice(ORDERS["customer"], 400), "y": generator.integers(0, 2, 400)})
    train["now"] = START + pd.to_timedelta(generator.integers(20, 120, 400), "D")
    data = {"train": train, "label": "y", "time": "now", "horizon": "0d"}
    run = run_recipe(tmp_path, ORDERS[ORDERS["at"] < TRAINING_END], {"data": data}).final
    log_path = tmp_path / "log.csv"
    body = {"rows": [{"customer": "00001", "now": str(AS_OF)}]}
    expected = zoo.load(run).predict(body["rows"], events=ORDERS).tolist()
    arguments = ("--workspace", tmp_path / "workspace", "--events", log_path, "--watch", "--poll-interval", 0.05)
    with run_server(run.run_id, *arguments) as server:
        status, response = server.send_request("/predict", body)
        assert status == 422
        assert "--events" in response["error"]
        previous_age = server.read_metrics()["zoo_feature_age_seconds", "log"]
        ORDERS.to_csv(tmp_path / "next.csv", index=False)
        (tmp_path / "next.csv").replace(log_path)
        server.wait_for_log("Now serving")
        assert server.send_request("/predict", body)[1]["probabilities"] == expected
        age = server.read_metrics()["zoo_feature_age_seconds", "log"]
    assert previous_age - age == pytest.approx(30 * 86400, abs=3600)
