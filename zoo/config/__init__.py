"""Recipes and the options that all commands share."""
