"""Adapters for the rest of OpenStack, and for what Cyborg left behind."""
