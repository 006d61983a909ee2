"""A module for each command, with `run` for its work and `describe` for its report."""
