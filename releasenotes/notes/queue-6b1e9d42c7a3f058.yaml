---
features:
  - |
    With ``queue: true``, a binding that finds no room waits as ``Queued``, and
    is served once there is some. Cards are held back for large requests, within
    the limits in ``[queue]``. ``GET /v2/queue`` lists what waits.
upgrade:
  - |
    A binding's ``hostname`` is null while it is ``Queued``. Programs that list
    other callers' bindings should expect that state once anyone queues.
