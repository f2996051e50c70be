---
features:
  - |
    With ``auth_strategy = token``, as in ``accel serve``, ``accel token create``
    makes a token with a project, a role and an optional expiry. The token
    file stays the admin's.
  - |
    An admin or a service binds for a project with ``project_id``. Members bind,
    extend and release for themselves where their quota has ``self_service=true``.
upgrade:
  - |
    The ``service`` role may now read device profiles, and bind for any project.
    To keep services to their own, set ``accel:binding:for_project`` to
    ``rule:admin_api``.
