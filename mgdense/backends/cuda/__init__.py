"""The CUDA back end. `jit/` and the `*_codegen` modules also work with no GPU."""
