"""The ledger's side of the agent protocol: orders go out, reports and heartbeats come in."""
