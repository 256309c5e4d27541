"""Stored runs and models, and their serializers."""
