"""The interfaces: what a driver implements, and what it may ask of the host."""
