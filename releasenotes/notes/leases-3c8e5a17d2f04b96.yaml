---
features:
  - |
    A binding can have a lease: ``duration`` in ``POST /v2/bindings``, or a
    quota's ``max_duration``. At its end the binding is released, unless it is
    attached, open, being moved or has a drive. Then it shows as ``overdue``.
upgrade:
  - |
    A lease expires only once the host's agent has found its units unused, so
    upgrade the agents before you use leases. An out-of-tree driver needs the
    new, optional method ``require_unused``. Otherwise expired bindings stay
    overdue until someone releases them.
