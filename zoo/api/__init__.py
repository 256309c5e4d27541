"""The Python API: one module per command, each importing only what it needs, and the steps that they share."""
