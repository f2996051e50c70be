"""Configuration options and their loading."""
