"""Finds hosts for a request through the capacity index, and explains why none fits."""
