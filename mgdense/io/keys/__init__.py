"""Columns of any type, which go from a file to an output beside the arrays and never into one."""
