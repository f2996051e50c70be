"""What is stored for each project: its tokens, its quota and its usage."""
