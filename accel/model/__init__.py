"""Records and rules. Pure: no I/O and no vendor."""
