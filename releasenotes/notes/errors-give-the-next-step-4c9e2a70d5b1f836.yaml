---
features:
  - |
    ``accel`` gives the next step after more mistakes: a refusal by policy or
    by a quota, an instance's UUID given as a binding's, a subcommand without
    its group, and NVLink for part of an NVSwitch host outside shared mode.
  - |
    ``accel`` warns when ``ACCEL_TOKEN`` is set but empty, and it therefore uses
    the admin token of a local ``accel serve``.
