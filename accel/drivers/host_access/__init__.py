"""Reads and changes the host's PCI functions, mdevs and device nodes, for any driver."""
