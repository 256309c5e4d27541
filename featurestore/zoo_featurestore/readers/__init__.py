"""From files and in-memory tables to typed batches."""
