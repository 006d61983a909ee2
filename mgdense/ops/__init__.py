"""Checks each call and builds its nodes. Nothing here evaluates."""
