"""The logistic fit's objective and optimizers."""
