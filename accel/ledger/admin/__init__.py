"""Jobs that add or delete records in bulk: the import from Cyborg, removal of hosts, retention."""
