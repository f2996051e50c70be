---
features:
  - |
    With ``queue: true``, a binding that finds no room waits as ``Queued``, with
    an empty ``hostname``, and is served once there is some. Cards are held back
    for large requests, within the limits in ``[queue]``.
    ``GET /v2/queue`` lists what waits.
