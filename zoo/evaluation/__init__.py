"""Metrics with paired intervals, and promotion gates."""
