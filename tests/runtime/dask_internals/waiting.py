"""Dask's own `wait` needs a default client."""


def wait(futures):
    for future in futures if isinstance(futures, list) else [futures]:
        future.exception(30)
