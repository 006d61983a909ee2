"""What `scripts/chaos` runs."""
