"""From a recipe to published runs: validation, fits, derived features and ensembles."""
