"""One pass over one device: accept orders, inspect, release, prepare, and report."""
