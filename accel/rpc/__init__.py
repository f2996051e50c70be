"""Carries messages between the services."""
