"""The routes for sharing accelerators among projects."""
