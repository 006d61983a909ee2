"""A module for each command, with `run`, and `describe` unless it only reports a written file."""
