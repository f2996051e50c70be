"""The commands for trying accel, and for setting up a host or a shell."""
