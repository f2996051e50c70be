"""Finds, through /proc, the processes and containers that have a device node."""
