"""Drivers that hand whole PCI functions to guests."""
