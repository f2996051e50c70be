---
features:
  - |
    A profile can ask for several cards (``resources:PGPU=4``), for a GPU in
    any form (``resources:GPU``), and by ``accel:count``, ``accel:model``,
    ``accel:min_memory`` and ``accel:affinity``. ``accel profile create`` has a
    flag for each, and ``accel explain`` names the key that rules a card out.
upgrade:
  - |
    ``accel:model`` matches a host's cards once its agent has been upgraded.
  - |
    A new profile is refused if it has over 64 groups, counting each card as
    one, or a group with both a GPU and another device. No host could serve
    one. Stored profiles are kept.
