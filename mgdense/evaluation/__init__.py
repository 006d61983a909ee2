"""Evaluates expressions, and owns all that outlasts a call: plans, cached values and lineage."""
