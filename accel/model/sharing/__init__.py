"""The rules for sharing accelerators among projects."""
