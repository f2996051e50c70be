---
features:
  - |
    New commands share cards among projects: ``accel token``, ``accel quota``,
    ``accel usage`` and ``accel binding extend``. ``accel bind`` has ``--project``,
    ``--for`` and ``--queue``. ``accel.client`` has a method for each.
    See ``docs/guides/sharing.md``.
