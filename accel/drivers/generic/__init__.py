"""The drivers that know no vendor and no PCI passthrough: mdevs, CPU pools, host devices, the fake."""
