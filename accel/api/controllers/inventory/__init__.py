"""The routes for hosts, devices, deployables, their attributes, and device profiles."""
