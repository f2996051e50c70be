"""Makes a host's hardware what the ledger says it should be."""
