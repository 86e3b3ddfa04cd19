"""A file for each subcommand. Its function's docstring and parameters make its help."""
