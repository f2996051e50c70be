---
features:
  - |
    Drivers state the NVLink and xGMI links of a device, and its partitions.
    ``accel host show --topology`` draws a host's PCIe tree with them. In the API, devices have
    ``peer_links`` and ``partitions``, and VANs have ``pci_path`` and ``partition``. Machine files
    can describe links.
