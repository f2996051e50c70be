"""A simulated host, on which the real drivers run."""
