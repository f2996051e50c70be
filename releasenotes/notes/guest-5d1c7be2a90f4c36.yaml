---
features:
  - |
    With the ``libvirt`` and ``qemu`` plugins, devices that share a PCIe switch
    on the host share a virtual one in a q35 guest. Stored addresses stay as
    they are; ``--readdress``, which ``accel render`` now takes too, regroups
    an older guest.
  - |
    Root ports reserve windows for large BARs, and an attach whose BARs the
    guest cannot map fails with the cause and the remedy.
  - |
    The plugins' setting ``irqs=node`` or ``irqs=cpuset`` keeps a VFIO device's
    interrupts on its NUMA node or on the guest's CPUs.
