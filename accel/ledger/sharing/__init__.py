"""Leases, and the queue of bindings that wait for room."""
