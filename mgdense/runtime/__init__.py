"""Runs plans: in this process, or as a Dask graph."""
