"""Where a request's units fit, and which place is best. Pure functions, with no I/O."""
