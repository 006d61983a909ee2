"""Matrix products: how they are divided, whether they are stored, and their steps."""
