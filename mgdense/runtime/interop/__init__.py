"""Users' Dask arrays and functions on a cluster."""
