"""Hosts with NVSwitches: their NVLink partitions, Fabric Manager, and the switches themselves."""
