---
other:
  - |
    The first line of ``accel fleet`` now counts units "in progress", where it
    said "under way". The JSON output is unchanged.
