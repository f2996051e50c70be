"""Views for operators: history, metrics, the fleet map, audits and upgrade checks."""
