"""The commands for sharing accelerators among projects."""
