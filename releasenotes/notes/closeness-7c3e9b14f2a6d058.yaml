---
features:
  - |
    A bind chooses a profile's devices as a set: by links, then PCIe bridges, then NUMA nodes. Each
    GPU gets its nearest NIC, copies of a group get one model, and single devices come from pairs
    that are already broken. ``accel:affinity`` and a host's partitions are hard rules.
upgrade:
  - |
    In a refusal's ``reasons``, a reason that more than three deployables share is given once, as
    "NAME and 7 more". The list may begin with what no host has.
