"""The feature interface and the built-in feature kinds."""
