"""Divides a plan's steps among the client and the workers."""
