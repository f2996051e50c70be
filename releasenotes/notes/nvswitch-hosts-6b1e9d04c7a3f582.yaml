---
features:
  - |
    On NVSwitch hosts with Fabric Manager in shared mode, an instance's whole GPUs are exactly one
    NVLink partition. It is activated before the binding is ``Bound``, restored after a reboot and
    deactivated on release. Without shared mode, a VM that is bound with all the GPUs gets the
    switches too. ``--machine hgx-h100-shared`` simulates such a host.
upgrade:
  - |
    A host with ``FABRIC_MODE=1`` offers no whole GPUs until NVIDIA's ``fmpm`` is installed, and
    GPUs that boot on VFIO there need ``[gpu_devices] module_ids``. Existing bindings are kept,
    but get no partition: a script or libvirt hook that activates partitions must go on doing so
    for them, and leave new bindings to accel.
