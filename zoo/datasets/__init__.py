"""Synthetic data in the contests' file formats. Each module has `generate_dataset(directory, row_count, seed)`."""
