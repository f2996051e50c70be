"""Keeps the agents in step with the ledger."""
