"""Resolves, evaluates and materializes the graph of features."""
