"""Presents the results of `zoo.evaluation` as one HTML page. See docs/reports.md."""
