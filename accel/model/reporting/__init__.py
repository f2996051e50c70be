"""What the audit finds, and what the metrics count."""
