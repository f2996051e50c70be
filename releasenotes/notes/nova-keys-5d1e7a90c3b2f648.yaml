---
features:
  - |
    Flavors can use ``resources:GPU``, counts, ``accel:model``, ``accel:min_memory`` and
    ``accel:affinity`` with no change to Nova. Each host with room is one allocation candidate,
    and a host with NVLink partitions offers only whole ones. The weigher also counts closeness
    and idle cards.
fixes:
  - |
    A new server whose first host fails to claim its CPUs or memory is now bound on the next host.
    That bind was refused, because Nova leaves the first host's accelerator requests behind.
upgrade:
  - |
    Providers gain ``CUSTOM_ACCEL_FOR_*`` traits for profiles that have these keys, several whole
    GPUs or more than two groups. Nova's first fetch of such a profile waits for them, for up to
    ``[placement] supply_wait``.
  - |
    The weigher's scores are further apart, so that packing outweighs Nova's own weighers. With the
    default ``weight_multiplier``, a programming costs 27 instead of 15, and an idle card 6 or more
    instead of 1.
