"""Column names: where they go, and when they must agree."""
