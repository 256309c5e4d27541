"""The compiled plan that scores small in-memory requests with the bits of batch scoring. See docs/latency.md."""
