---
upgrade:
  - |
    The database has a new schema, 004, which stores each binding's request,
    state and times. Run ``accel-manage db upgrade``.
other:
  - |
    A released binding's ``uuid`` is now refused for ``retention_days`` after
    the release, whatever the type of its units, and even if its device has
    been forgotten.
