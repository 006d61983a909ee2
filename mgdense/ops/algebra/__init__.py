"""Products, norms, diagonals and the QR tree."""
