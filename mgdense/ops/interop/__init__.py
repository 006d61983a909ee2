"""Other libraries' arrays and frames as plain values."""
