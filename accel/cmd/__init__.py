"""Entry points that put the services together."""
