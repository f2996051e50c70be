---
features:
  - |
    A project can have a quota: ``accel quota set`` or ``/v2/quotas``. It limits
    units by resource class, ``cards`` or ``cards:MODEL``, for bindings, Nova's
    servers, pods and adoptions together. A claim past it gets 409
    ``over_quota``. An evacuation is never refused, and lowering a quota takes
    nothing away.
upgrade:
  - |
    Upgrade every API and conductor before you set a quota, as older ones do not
    check it.
fixes:
  - |
    When accel refuses the bind of an unshelve, it deletes the server's
    allocation in Placement, which Nova would keep.
