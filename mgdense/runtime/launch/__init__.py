"""Starts a cluster, or connects to one."""
