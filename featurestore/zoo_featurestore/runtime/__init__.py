"""Memory budget, progress, the partition executor and kernel compilation."""
