"""The device plugin, which serves extended resources."""
