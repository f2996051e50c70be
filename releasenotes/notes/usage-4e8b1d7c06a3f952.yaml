---
features:
  - |
    ``GET /v2/usage`` reports card-hours and unit-hours by project, model and
    instance, as JSON or CSV. A driver may state ``Offer.card_share``.
  - |
    ``/metrics`` has each project's holdings and limits, the queue, overdue
    leases, and ``accel_van_info``, which joins with dcgm-exporter's metrics.
upgrade:
  - |
    ``accel-manage db upgrade`` starts the usage of the units that are bound.
    Their models and shares of a card are estimates until their agents have
    been upgraded, so set quotas on ``cards`` after that.
  - |
    Metrics now name projects and instances, for callers who pass the new rule
    ``accel:metrics:all_projects``, and there is a series for each held VAN
    while there are at most 10,000. ``/metrics?vans=false`` leaves those series
    out, and ``vans=true`` gives any number.
