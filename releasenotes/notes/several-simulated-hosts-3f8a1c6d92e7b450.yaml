---
features:
  - |
    ``accel serve --hosts N`` runs up to 16 simulated hosts in one process, named ``sim-1``,
    ``sim-2`` and so on. Drains and moves can then be tried with no broker and no database server.
