---
features:
  - |
    ``accel fleet``, the page and ``/v2/fleet`` show each project's holdings
    against its quota, the queue and the leases, once any project has a quota,
    a token, a lease or a queued request. Members and readers then see those of
    their own project, and no hosts. To keep the map from them, set the policy
    rule ``accel:fleet:get_own`` to ``!``.
