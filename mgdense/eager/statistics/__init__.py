"""Weighted means, covariances and checks of validity."""
