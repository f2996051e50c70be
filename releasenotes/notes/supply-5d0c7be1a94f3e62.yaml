---
features:
  - |
    Where types can mix, as with MIG, the free part of a card in use changes
    its type on demand, for Nova and for Kubernetes.
  - |
    ResourceSlices have ``resource.kubernetes.io/pcieRoot``, the capacity
    ``accel.local/memory``, and attributes for a device's PCIe switch, NVLink
    island and partitions. Cards open for selectors and ``matchAttribute``
    constraints on them, and for pods that ask for a DeviceClass as an extended
    resource. The GPUs of a partition are bound together.
upgrade:
  - |
    Apply ``accel-kube.yaml`` again. Its account now lists DeviceClasses, to
    find the one behind an extended resource.
