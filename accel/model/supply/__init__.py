"""What Nova and Kubernetes are offered. Pure functions, with no I/O."""
