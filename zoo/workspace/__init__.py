"""The workspace directory, its runs and a command's outputs."""
