"""All code that uses the private or undocumented parts of Dask, dask-cuda and distributed-ucxx.

It holds no policy. Each thing that it assumes has a test in `tests/runtime/dask_internals/`.
"""
