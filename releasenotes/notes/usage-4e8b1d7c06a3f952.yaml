---
features:
  - |
    ``GET /v2/usage`` reports card-hours and unit-hours by project, model and
    instance, as JSON or CSV. A driver may state ``Offer.card_share``.
  - |
    ``/metrics`` has each project's holdings and limits, the queue and overdue
    leases. ``/metrics/vans`` has a series for each held VAN, which joins with
    dcgm-exporter's metrics; it needs a scrape job of its own.
upgrade:
  - |
    ``accel-manage db upgrade`` starts the usage of the units that are bound.
    Their models and shares of a card are estimates until their agents have
    been upgraded, so set quotas on ``cards`` after that.
  - |
    Metrics now name projects. Those of projects other than the caller's need
    the new rule ``accel:metrics:all_projects``, which admins and services pass.
