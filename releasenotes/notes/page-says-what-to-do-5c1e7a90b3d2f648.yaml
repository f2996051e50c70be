---
features:
  - |
    On the page at ``/ui``, each problem opens to its full text, what to do and the
    commands to copy. A host opens too. The map shows a move that is under way, why a
    card is disabled, and which function a region's free functions serve.
  - |
    The page's audit says what it compared in each source, and whether one that it
    could not check is not configured, failing or not answering. A finding stays, marked
    as not rechecked, until a later audit has compared its host again.
  - |
    The page's search finds types, profiles, deployables and the instance of a failed
    bind, and takes the wildcards ``*`` and ``?``. The free counts follow the filters.
fixes:
  - |
    On the page, Back closes the panel or undoes the last filter. The panel no longer
    hides the outage banner, and units are large enough to tap on a phone. Previous and
    Next come before the hosts, and they and Run audit keep the keyboard's focus. All
    times are in the viewer's zone, and name it. The type menu shows its whole value.
  - |
    The sign-in form names the token file that the service uses, also with
    ``accel serve --state-dir``. It gives the path only to a browser on loopback whose
    request shows no sign of a proxy.
