---
fixes:
  - |
    If the old binding of an open move was released and its UUID was bound again, the new binding
    counted as part of that move, and the project could exceed its quota.
  - |
    Only admins see a host's ``drain_reason``, as on the map and in refusals. For others it is null.
