"""The application's probes and its queue of large requests, with a scorer that blocks until it is released."""

import asyncio
import json
import threading
from types import SimpleNamespace

import numpy as np

from zoo.scoring.request import RequestScores
from zoo.serving.access import AccessPolicy
from zoo.serving.application import MAX_INLINE_ROWS, MAX_QUEUED_REQUESTS, ScoringApplication


async def request_status(application, path, row_count=None):
    """Return the status of a GET of `path`, or of a POST of `row_count` rows."""
    messages = []

    async def receive():
        return {"body": json.dumps({"rows": [{}] * row_count}).encode()}

    async def send(message):
        messages.append(message)

    await application({"path": path, "method": "POST" if row_count else "GET", "headers": []}, receive, send)
    return messages[0]["status"]


def test_application_is_healthy_but_not_ready_without_model():
    application = ScoringApplication(AccessPolicy(is_loopback=True, token=None))
    assert asyncio.run(request_status(application, "/health")) == 200
    assert asyncio.run(request_status(application, "/ready")) == 503
    assert asyncio.run(request_status(application, "/predict", 1)) == 503


def test_application_answers_probes_and_small_requests_while_large_ones_are_queued():
    release_event = threading.Event()

    def score_request(rows, context):
        if len(rows) > MAX_INLINE_ROWS:
            assert threading.current_thread() is not threading.main_thread()
            release_event.wait()
        return RequestScores(np.zeros(len(rows)), {}, [])

    application = ScoringApplication(AccessPolicy(is_loopback=True, token=None))
    scorer = SimpleNamespace(score_request=score_request)
    application.model = SimpleNamespace(scorer=scorer, input_schema={}, requires_history=False, encoded_identity=None)

    async def send_requests():
        requests = (request_status(application, "/predict", MAX_INLINE_ROWS + 1) for _ in range(MAX_QUEUED_REQUESTS))
        queued_statuses = asyncio.gather(*requests)
        try:
            await asyncio.sleep(0)
            assert await request_status(application, "/health") == 200
            assert await request_status(application, "/predict", 1) == 200
            assert await request_status(application, "/predict", MAX_INLINE_ROWS + 1) == 429
            assert not queued_statuses.done()
        finally:
            release_event.set()
        assert set(await queued_statuses) == {200}

    asyncio.run(send_requests())
