"""The Dask executors: threads on one machine, and dask.distributed with a shared workspace."""
