"""The NumPy back end. It works in cache-sized tiles."""
