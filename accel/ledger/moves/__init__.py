"""Moves of an instance to another host: starting and ending one, and planning a drain."""
