"""Reads the YAML and JSON files of `accel profile create` and `accel apply`."""
