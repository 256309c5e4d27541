"""Continues a stored model on new rows, without its training files. See docs/updates.md."""
