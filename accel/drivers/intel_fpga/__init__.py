"""Intel FPGAs under the kernel's Device Feature List (DFL) drivers."""
