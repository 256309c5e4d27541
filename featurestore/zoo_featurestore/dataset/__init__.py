"""The labelled table, its folds and its splits."""
