"""How close the units of one instance are: links, PCIe paths, NUMA nodes and partitions."""
