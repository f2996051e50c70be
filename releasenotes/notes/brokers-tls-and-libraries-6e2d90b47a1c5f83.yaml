---
features:
  - |
    The default options work with RabbitMQ 3.10 to 4.3. A service that cannot
    listen says so in its log and in ``systemctl status``, and an agent then
    stops its heartbeats, so that its host takes no binds.
  - |
    accel installs under OpenStack's upper constraints from 2025.2 on.
upgrade:
  - |
    TLS connections now check the server's certificate and name, against the
    system's authorities unless a file is named. This affects the broker, MySQL
    URLs with ``ssl*`` parameters, and PostgreSQL URLs with ``sslmode=require``,
    or with another ``ssl*`` parameter and no ``sslmode``. Run
    ``accel-status upgrade check`` before you restart the services. If it fails,
    name the server as its certificate does, and name its authority; see
    ``docs/reference/security.md``. Do the same in the agents' files, which it does not read.
  - |
    HTTPS clients trust the system's authorities in place of certifi's. To keep
    another list, name it in ``cafile``, ``OS_CACERT`` or ``REQUESTS_CA_BUNDLE``.
  - |
    Existing RabbitMQ queues need no change, and agents of the first release
    keep working. Upgrade them before you move to RabbitMQ 4.3, unless they have
    the two quorum options. An upgraded agent replaces its three queues with one
    exclusive queue. Once all services are upgraded, the queues ``accel-agent``,
    ``accel-conductor.HOST`` and ``accel-conductor-routine.HOST`` are unused, and
    may be deleted.
  - |
    ``accel-agent`` refuses a ``host`` of more than 243 characters, with which it
    never received an order. ``accel-status upgrade check`` names such hosts.
    Give each a shorter name, and forget the old one.
  - |
    A service stops at start if an option needs a library that is missing, or if
    it names a notification driver that is not installed. The message says
    which. ``use_journal`` needs the new extra ``journal``.
  - |
    A database URL that starts with ``mysql://`` or ``mariadb://`` now uses
    PyMySQL. Write ``mysql+mysqldb://`` to keep mysqlclient.
fixes:
  - |
    With ``[keystone_authtoken] memcached_servers``, every request got 500. The
    memcached clients are now installed with accel.
  - |
    A notification that the broker refused, or that was sent before the first
    connection to it, was dropped. It is now sent again.
  - |
    A service that the broker refused left a connection open at each attempt.
security:
  - |
    ``memcache_tls_enabled`` now holds even with
    ``memcache_use_advanced_pool = false``.
