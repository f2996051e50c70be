---
features:
  - |
    ``/openapi.json`` describes every field of every reply, errors and attach handles included, so
    a client that is generated from it has typed records. The replies themselves are unchanged.
fixes:
  - |
    A client generated from ``/openapi.json`` can give the amounts and traits of a profile's
    groups, and can create attributes. The document also has the right shape for a 503 from
    Keystone's middleware.
