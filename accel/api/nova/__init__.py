"""What the API does for Nova alone."""
