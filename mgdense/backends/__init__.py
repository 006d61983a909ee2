"""One block's work, on NumPy or on CUDA."""
