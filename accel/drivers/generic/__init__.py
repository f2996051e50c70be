"""The drivers that need no vendor's software: mdevs, CPU pools, host devices and the fake."""
