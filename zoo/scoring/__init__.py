"""Scores new rows with a stored model, and checks them for drift. Nothing here imports Dask or MLflow."""
