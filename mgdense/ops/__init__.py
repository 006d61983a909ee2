"""Checks each call and builds its expression. The few that run at the call take a runtime."""
