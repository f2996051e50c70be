"""Hosts, devices, deployables, their attributes, and device profiles."""
