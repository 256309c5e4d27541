"""Code shared by the models that take a `Fields` input: `ftrl` and `ffm`."""
