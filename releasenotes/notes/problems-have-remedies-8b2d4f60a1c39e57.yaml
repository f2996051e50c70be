---
features:
  - |
    Each problem of ``accel fleet`` and ``GET /v2/fleet``, and each finding of
    ``accel audit``, now says what to do, with the commands that the caller may run.
    The audit also says what it compared in each source, and why it could not check one.
fixes:
  - |
    ``accel audit`` checks twice, and dropped a finding whose source answered only
    once. It now keeps that finding.
