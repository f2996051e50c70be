"""Rules for particular kinds of device: CPU pools, drives and FPGAs."""
