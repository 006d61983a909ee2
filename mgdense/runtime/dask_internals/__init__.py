"""All code that uses the private state of Dask or dask-cuda."""
