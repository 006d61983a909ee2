"""Matrix products by cuBLAS and by kernels for narrow matrices."""
