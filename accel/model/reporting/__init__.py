"""Records that are only read: the audit, the fleet map and the metrics."""
