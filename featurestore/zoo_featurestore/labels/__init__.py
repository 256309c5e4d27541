"""Labels derived from an event log, or joined from a second table."""
