"""The routes of the REST API: one controller for each collection."""
