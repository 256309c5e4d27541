"""Event logs and side tables: ingestion, the index by key and time, and point-in-time aggregation.

Nothing in this package reads rows or labels, so everything that it builds can be rebuilt from newer files.
"""
