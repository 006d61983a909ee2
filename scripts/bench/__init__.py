"""The benchmark: each result is checked, then timed beside its peers in the same run."""
