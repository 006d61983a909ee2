"""Runs a program in this process, whether that is the client or a worker."""
