"""One module for each kind of simulated card."""
