"""The subcommands. Each is a function, whose docstring and list of flags make its help."""
