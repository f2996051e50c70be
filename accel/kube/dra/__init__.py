"""The Dynamic Resource Allocation driver, which serves ResourceClaims."""
