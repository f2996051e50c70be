"""Bitstream formats, sources and the agent's cache."""
