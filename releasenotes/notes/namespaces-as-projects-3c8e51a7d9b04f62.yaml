---
features:
  - |
    ``accel-kube`` books a pod's units to the project that has its namespace's
    name, or to the one that ``--project NAMESPACE=PROJECT`` gives. They count
    in its quota and usage, through DRA and through the device plugin. A pod
    over its quota stays pending, with the reason in its events.
upgrade:
  - |
    New claims and pods belong to their namespace's project, and no longer to
    that of ``accel-kube``'s credentials. Those that are bound already stay
    where they are. ``--project '*=PROJECT'`` keeps them all in one project.
    If tenants may create namespaces, map them before you set quotas.
  - |
    The first start of a device plugin's container now waits for accel's API,
    unless its units have passed to the pod's project already.
  - |
    Until a node's ``accel-kube`` is upgraded, its pods stay in that program's
    own project, and the queue gets no part of a card that one of them uses.
