---
features:
  - |
    New commands share cards among projects: ``accel token``, ``accel quota``,
    ``accel usage`` and ``accel binding extend``. ``accel bind`` has ``--project``,
    ``--for`` and ``--queue``. ``accel.client`` has a method for each. See ``docs/sharing.md``.
upgrade:
  - |
    A queued binding has no ``hostname``, nor has one that failed in the queue. Before anyone
    uses the queue, upgrade the programs that list bindings with ``accel.client``, which include
    ``accel`` and ``accel-kube``: an older client cannot read such a binding.
