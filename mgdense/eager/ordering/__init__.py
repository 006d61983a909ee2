"""Sorts, quantiles, searches, counts, groups and scans."""
