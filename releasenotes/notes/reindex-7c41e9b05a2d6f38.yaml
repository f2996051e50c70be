---
features:
  - |
    ``accel-manage db reindex`` rebuilds the capacity index and Nova's offer index from the
    deployables and their VANs. The services may keep running.
upgrade:
  - |
    ``accel-manage db upgrade`` rewrites the capacity index, so it takes longer in a large fleet.
    If that part is interrupted, the next API or conductor to start finishes it.
