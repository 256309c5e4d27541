"""Reading files, integer coding, SQL features and materialised columns. Knows nothing of models."""
