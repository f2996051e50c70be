---
features:
  - |
    ``accel move INSTANCE [--to HOST]`` binds a replacement for each of an
    instance's bindings on one other host, all or none. ``--confirm`` releases
    the old units and ``--revert`` the new ones. The route is
    ``POST /v2/moves``. A move that is under way shows in
    ``accel binding list``, which takes ``--moving``, and in the history.
  - |
    ``accel host drain`` prints the command that moves each of the host's
    instances, or why one has no place. With ``accel bind --allow-drained``,
    an admin can test a drained host.
  - |
    ``accel device disable`` takes ``--reason``.
  - |
    ``--deployable`` takes a name or a PCI address, and ``--bitstream`` a name.
    The ``accel device`` commands take a deployable's name as the address.
    ``accel move`` and the ``--instance`` filter of lists take the name of an
    attached guest.
