"""`zoo init`: samples the input files, infers each column's type and role, and writes a recipe."""
