---
features:
  - |
    ``accel apply -f FILE`` and ``POST /v2/apply`` make profiles, labels and quotas match a YAML or
    JSON file. An apply shows its difference, changes all or nothing, and can be repeated.
    ``--dry-run`` changes nothing, and ``--prune`` deletes what the file's sections lack.
    A changed profile keeps its UUID, and affects later binds only. With Placement, changing its
    groups or pruning it takes ``--force``, because Nova reads it again to evacuate or unshelve.
    The change is recorded as the event ``profile.updated``.
  - |
    ``accel device label`` adds traits to a device and removes them. ``accel device pin`` limits a
    card to some of its types, and ``--undo`` lifts that. ``accel device show`` lists both, and
    deployables have the fields ``labels`` and ``pins``. The policy rules ``accel:apply``,
    ``accel:device:label`` and ``accel:device:pin`` follow the rules for profiles, attributes and
    quotas by default.
fixes:
  - |
    ``accel profile create`` refuses a second ``--file``. It used to ignore all but the last.
