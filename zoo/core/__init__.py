"""The model, ensemble and input interfaces, and plugin discovery."""
