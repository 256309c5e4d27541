"""The built-in models and ensembles. They register through entry points, like third-party plugins."""
