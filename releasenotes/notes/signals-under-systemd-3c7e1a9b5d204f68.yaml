---
fixes:
  - |
    A service could miss a SIGTERM that came right after a SIGHUP, so that
    ``systemctl stop`` waited for its timeout and then killed it.
  - |
    SIGTERM or SIGHUP no longer kills an ``accel serve`` that is still restoring
    units. It finishes its driver calls and stops, or ignores the SIGHUP.
  - |
    An agent now waits for its privileged helper to end, so systemd no longer
    kills the helper at each stop.
