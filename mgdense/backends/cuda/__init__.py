"""The CUDA back end. `codegen` and `compiler` also work with no GPU."""
