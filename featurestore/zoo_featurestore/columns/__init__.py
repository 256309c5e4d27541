"""Partitioned columns: dictionary encoding, binning and external sorting."""
