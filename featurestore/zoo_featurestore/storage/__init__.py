"""The array file format and the content-addressed cache."""
