"""Fixtures for the shared runs and their report."""

import pytest

from tests.zoo.report_runs import get_shared_report, get_shared_runs


@pytest.fixture
def runs(tmp_path_factory):
    return get_shared_runs(tmp_path_factory.getbasetemp())


@pytest.fixture
def report(tmp_path_factory):
    return get_shared_report(tmp_path_factory.getbasetemp())
