"""One `zoo serve` process with two workers: scores, refusals, metrics, swaps and shutdown."""

import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

import zoo
from tests.zoo.logs import generate_click_log
from tests.zoo.serving.server_process import TIMEOUT_SECONDS, TOKEN, run_server, wait_until
from zoo.serving.request_body import MAX_BODY_BYTES, MAX_ROW_COUNT

CONTEXT = {"when": "2024-03-08 10:00:00", "user": "u1", "site": "s4"}
CANDIDATES = [{"ad": 1, "price": 0.5, "tags": "t4 t11"}, {"ad": 99, "price": None, "tags": "t4"}]
ROWS = [CONTEXT | candidate for candidate in CANDIDATES]
SWAP_COUNT = 20
SCALARS = {
    "string": st.text(max_size=8) | st.sampled_from(["u1", "1.5", "2024-03-08", "0001-01-01", "t4 t11"]),
    "number": st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.just(10**400),
    "integer": st.integers(),
    "boolean": st.booleans(),
    "null": st.none(),
}
JSON_VALUES = st.recursive(
    st.one_of(*SCALARS.values()),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=2), values, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Two exports that give different probabilities."""
    directory = tmp_path_factory.mktemp("serving")
    options = {"workspace": directory / "workspace", "quiet": True}
    paths = []
    for seed in range(2):
        data = {"label": "click", "time": "when", "numeric": ["price"], "multi": {"tags": " "}}
        recipe = {
            "data": data | {"train": generate_click_log(500, seed).drop(columns="id")},
            "validation": {"last_periods": 1},
            "features": {"hour": {"kind": "clock", "of": "when", "part": "hour"}},
            "models": {"lr": {"iterations": 5}},
        }
        paths.append(zoo.export(zoo.train(recipe, "lr", **options).final, directory / f"export{seed}", **options))
    return paths


@pytest.fixture(scope="module")
def expected_scores(exports):
    """The batch path's probabilities for `ROWS`, by run id."""
    scores = {
        zoo.load(path).stored_model.run_summary.run_id: zoo.predict(path, pd.DataFrame(ROWS), quiet=True)
        for path in exports
    }
    scores = {run_id: table["click"].to_pylist() for run_id, table in scores.items()}
    assert len(set(map(tuple, scores.values()))) == 2
    return scores


@pytest.fixture(scope="module")
def link(exports):
    path = exports[0].parent / "current"
    path.symlink_to(exports[0])
    return path


@pytest.fixture(scope="module")
def server(link):
    with run_server(link, "--workers", 2, "--watch", "--poll-interval", 0.02) as running_server:
        yield running_server


def repoint_link(link, target):
    new_link = link.with_name("next")
    new_link.symlink_to(target)
    new_link.replace(link)


def request_run_id(server, expected_scores, connection=None):
    """Score `ROWS`, check them against the model that the response names, and return its run id."""
    status, response = server.send_request("/predict", {"rows": ROWS}, connection=connection)
    assert status == 200
    assert response["probabilities"] == expected_scores[response["model"]["run_id"]]
    return response["model"]["run_id"]


@contextmanager
def generate_load(server, expected_scores):
    """Send checked requests on three persistent connections. Yield the growing list of their run ids."""
    run_ids = []
    stop_event = threading.Event()

    def send_requests():
        with server.open_connection() as connection:
            while not stop_event.wait(0.005):
                run_ids.append(request_run_id(server, expected_scores, connection))

    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(send_requests) for _ in range(3)]
        try:
            yield run_ids
        finally:
            stop_event.set()
        for future in futures:
            future.result()


def build_strategy(schema, schemas):
    """Return a strategy for the JSON Schema `schema`, whose references are in `schemas`."""
    if "$ref" in schema:
        return build_strategy(schemas[schema["$ref"].rpartition("/")[2]], schemas)
    if "oneOf" in schema:
        return st.one_of(build_strategy(option, schemas) for option in schema["oneOf"])
    if isinstance(schema["type"], list):
        return st.one_of(build_strategy(schema | {"type": name}, schemas) for name in schema["type"])
    if schema["type"] == "array":
        return st.lists(build_strategy(schema["items"], schemas), max_size=3)
    if schema["type"] == "object":
        optional = {name: build_strategy(member, schemas) for name, member in schema["properties"].items()}
        required = {name: optional.pop(name) for name in schema.get("required", ())}
        return st.fixed_dictionaries(required, optional=optional)
    return SCALARS[schema["type"]]


@pytest.mark.parametrize("repeat_count", [0, 1, MAX_ROW_COUNT // 2])
def test_server_matches_batch_scores_for_rows_and_candidates(server, expected_scores, repeat_count):
    expected = expected_scores[request_run_id(server, expected_scores)] * repeat_count
    for body in ({"rows": ROWS * repeat_count}, {"context": CONTEXT, "candidates": CANDIDATES * repeat_count}):
        assert server.send_request("/predict", body)[1]["probabilities"] == expected


def test_server_reads_arrays_and_texts_of_multi_valued_column_alike(server, expected_scores):
    expected = expected_scores[request_run_id(server, expected_scores)]
    rows = [ROWS[0] | {"tags": ["t4", "t11"]}, ROWS[1] | {"tags": ["t4"]}]
    assert server.send_request("/predict", {"rows": rows})[1]["probabilities"] == expected
    rows = [ROWS[0] | {"tags": ["t4", 7]}, ROWS[0] | {"tags": None}]
    text_rows = [ROWS[0] | {"tags": "t4 7"}, ROWS[0] | {"tags": ""}]
    assert server.send_request("/predict", {"rows": rows}) == server.send_request("/predict", {"rows": text_rows})


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_text"),
    [
        (b"{", 400, "JSON"),
        (b'{"rows": [{"user": "\xff"}]}', 400, "UTF-8"),
        ({"row": ROWS}, 422, "`row`"),
        ({"rows": "train.csv"}, 422, "$.rows"),
        ({"rows": [ROWS[0], 3]}, 422, "$.rows[1]"),
        ({"rows": ROWS, "context": CONTEXT}, 422, "rows and context"),
        ({"rows": [CONTEXT | {"price": 1, "tags": ""}]}, 422, "'ad'"),
        ({"rows": [ROWS[0] | {"price": "cheap"}]}, 422, "'price'"),
        ({"rows": [ROWS[0] | {"when": "soon"}]}, 422, "'when'"),
        ({"rows": [ROWS[0] | {"user": ["u1"]}]}, 422, "'user'"),
        ({"rows": [ROWS[0] | {"tags": [["t4"]]}]}, 422, "'tags'"),
        ({"rows": [ROWS[0] | {"tags": ["t4"]}, ROWS[1]]}, 422, "'tags' must be an array in every row"),
        ({"context": CONTEXT | {"ad": 1}, "candidates": CANDIDATES}, 422, "'ad'"),
        (b'{"rows": [{"extra": ' + b"[" * 9 + b"]" * 9 + b"}]}", 422, "'extra' exceeds the nesting limit"),
        (b'{"rows": [{"extra": ' + b"[" * 1_000_000, 422, "nesting limit"),
        ({"rows": [{}] * (MAX_ROW_COUNT + 1)}, 413, "rows has 10,001"),
        ({"rows": [{str(index): 1} for index in range(MAX_ROW_COUNT)]}, 413, "distinct keys"),
        ({"rows": [{"k" * 1001: 1}]}, 413, "1,001 characters"),
        ({"context": {"user": "u" * 100_000}, "candidates": [{}] * 1000}, 413, "context has"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_server_refuses_invalid_body_and_names_cause(server, body, expected_status, expected_text):
    status, response = server.send_request("/predict", body)
    assert status == expected_status
    assert expected_text in response["error"]


def test_server_refuses_oversized_body_before_it_ends(server):
    assert server.send_request("/predict", b"", {"Content-Length": MAX_BODY_BYTES + 1})[0] == 413
    unterminated_chunk = b"%x\r\n%b\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1))
    assert server.send_request("/predict", unterminated_chunk, {"Transfer-Encoding": "chunked"})[0] == 413


def test_server_checks_token_host_path_and_method(server):
    wrong_token = {"Authorization": f"Bearer {TOKEN[:-1]}"}
    assert server.send_request("/predict", {"rows": ROWS}, wrong_token)[0] == 401
    statuses = [server.send_request(path, None, wrong_token)[0] for path in ("/metrics", "/health", "/ready")]
    assert statuses == [401, 200, 200]
    assert server.send_request("/ready", None, {"Host": "localhost.example.com"})[0] == 403
    assert server.send_request("/ready", None, {"Host": "localhost:8000"})[0] == 200
    assert server.send_request("/predict")[0] == 405
    assert server.send_request("/unknown")[0] == 404


def test_server_answers_generated_requests_as_its_schema_declares(server):
    document = server.send_request("/openapi.json")[1]
    validate(document)
    schemas = document["components"]["schemas"]
    assert schemas["Row"]["required"] == sorted(ROWS[0])
    operation = document["paths"]["/predict"]["post"]
    request_schema = operation["requestBody"]["content"]["application/json"]["schema"]
    valid_cells = build_strategy(schemas["PartialRow"], schemas)
    arbitrary_cells = st.dictionaries(st.sampled_from([*ROWS[0], "USER", ""]), JSON_VALUES, max_size=2)
    edited_rows = st.lists((valid_cells | arbitrary_cells).map(ROWS[0].__or__), min_size=1, max_size=3)

    @settings(max_examples=100, deadline=None, derandomize=True, database=None)
    @given(build_strategy(request_schema, schemas) | st.fixed_dictionaries({"rows": edited_rows}))
    def check_response(body):
        status, response = server.send_request("/predict", body)
        assert status in (200, 422), "".join(server.log_lines[-12:])
        response_schema = operation["responses"][str(status)]["content"]["application/json"]["schema"]
        Draft202012Validator(response_schema | {"components": document["components"]}).validate(response)

    check_response()


def test_server_sums_metrics_across_workers(server, expected_scores):
    before = server.read_metrics()
    for _ in range(30):
        request_run_id(server, expected_scores)
    after = server.read_metrics()
    expected_increases = {
        ("zoo_requests_total", "200"): 30,
        ("zoo_request_duration_seconds_count",): 30,
        ("zoo_rows_total",): 60,
        ("zoo_unseen_rows_total", "ad"): 30,
        ("zoo_unseen_rows_total", "site"): 0,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected_increases} == expected_increases
    expected_age = time.time() - generate_click_log(500)["when"].max().timestamp()
    assert after["zoo_feature_age_seconds", "training"] == pytest.approx(expected_age, abs=86400)


def test_server_reports_port_in_use(server, exports):
    with pytest.raises(zoo.UserError, match=f"Port {server.port} of 127.0.0.1 is in use"):
        zoo.serve(exports[0], port=server.port)


def test_watch_swaps_twenty_models_under_load_without_losing_request(server, link, exports, expected_scores):
    with generate_load(server, expected_scores) as run_ids:
        for swap_index in range(1, SWAP_COUNT + 1):
            repoint_link(link, exports[swap_index % 2])
            server.wait_for_log("Now serving")
            assert request_run_id(server, expected_scores) == list(expected_scores)[swap_index % 2]
    assert set(run_ids) == set(expected_scores)


def test_watch_keeps_model_while_directory_is_corrupt_or_incomplete(server, link, exports, expected_scores):
    first_run_id, second_run_id = expected_scores
    directory = shutil.copytree(exports[0], link.with_name("mutable"))
    repoint_link(link, directory)
    server.wait_for_log("Now serving")
    with generate_load(server, expected_scores) as run_ids:
        for path in directory.glob("*.model"):
            path.chmod(0o644)
            path.write_bytes(bytes(path.stat().st_size))
        server.wait_for_log("Cannot load")
        shutil.rmtree(directory)
        server.wait_for_log("no export directory")
        directory.mkdir()
        shutil.copy(exports[1] / "model.json", directory)
        server.wait_for_log("still serving")
        assert request_run_id(server, expected_scores) == first_run_id
    assert set(run_ids) == {first_run_id}
    assert server.read_metrics()["zoo_model_load_failures_total",] >= 3
    shutil.copytree(exports[1], directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.json"))
    wait_until(lambda: request_run_id(server, expected_scores) == second_run_id)


def test_supervisor_replaces_killed_workers(server, expected_scores):
    run_id = request_run_id(server, expected_scores)
    workers = psutil.Process(server.process.pid).children()
    assert len(workers) == 2
    for worker in workers:
        os.kill(worker.pid, signal.SIGKILL)
    server.wait_for_log("Starting another")
    server.wait_for_log("Starting another")
    assert request_run_id(server, expected_scores) == run_id


def test_sigterm_drains_request_in_flight(server, expected_scores):
    """This stops the shared server, so it is the last test."""
    workers = psutil.Process(server.process.pid).children()
    body = json.dumps({"rows": ROWS}).encode()

    def is_refusing_connections():
        try:
            with server.open_connection() as probe:
                probe.connect()
        except ConnectionError:
            return True
        return False

    def iter_body_parts():
        yield body[:10]
        server.process.terminate()
        wait_until(is_refusing_connections)
        yield body[10:]

    with server.open_connection() as connection:
        server.send_request("/health", connection=connection)
        status, response = server.send_request("/predict", iter_body_parts(), connection=connection)
    assert status == 200
    assert response["probabilities"] == expected_scores[response["model"]["run_id"]]
    assert server.process.wait(TIMEOUT_SECONDS) == 0
    assert not any(worker.is_running() for worker in workers)
    log = "".join(server.log_lines)
    assert TOKEN not in log
    assert "Traceback" not in log
