---
fixes:
  - |
    A forgotten host or card that comes back after ``retention_days`` now cleans the units that
    were released while it was away. They used to be kept without an owner.
