"""Encoders, which convert feature columns to each form of model input."""
