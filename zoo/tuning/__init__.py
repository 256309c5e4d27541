"""Searches for a model's parameters, features and sort order, on validation rows alone."""
