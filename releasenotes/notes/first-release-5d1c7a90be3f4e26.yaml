---
prelude: >
  The first release of accel, a service that manages accelerators from
  discovery to release behind OpenStack Cyborg's v2 API.
features:
  - |
    The API serves Cyborg's routes at microversions 2.0 to 2.3, and adds
    ``/v2/bindings``, ``/v2/vans``, ``/v2/moves``, ``/v2/hosts``,
    ``/v2/history``, ``/v2/audit``, ``/healthcheck`` and ``/openapi.json``.
    Under overload it answers 429 or 503, with ``Retry-After``.
  - |
    ``accel-api``, ``accel-conductor`` and ``accel-agent`` run over RabbitMQ
    with MariaDB or PostgreSQL. ``accel serve`` runs all three in one process
    on SQLite, with real or simulated cards.
  - |
    Drivers, under Cyborg's names, carry mdevs, NVIDIA GPUs, Intel and Alveo
    FPGAs, PCI and SR-IOV functions and NVMe drives from discovery to cleaning.
    Agents restore their units after a reboot, and reload driver options on
    SIGHUP.
  - |
    ``host_device_driver`` offers device nodes such as ``/dev/kvm``, and
    ``cpu_pool_driver`` exclusive and shared CPUs. libvirt domains are pinned to
    those, and containers are confined to them before they start.
  - |
    ``accel bitstream`` inspects, signs, stores and lists bitstreams. Signatures
    are checked before a region is touched, and can be required. A region's
    sole owner can reprogram it at run time.
  - |
    The ``accel`` command and ``accel.client`` manage profiles and bindings.
    Profiles come from flags or from YAML or JSON files. The command has shell
    completion, and exit statuses that tell an absent service from a refusal.
  - |
    ``accel fleet`` and ``/ui`` show hosts, cards and units as a map.
    ``/metrics`` serves Prometheus, and ``etc/prometheus`` has example alerts.
  - |
    Operators can drain a host, end a quarantine, forget what is gone for good,
    and follow a request through the history and the logs.
  - |
    ``etc/`` has systemd units, the sudo rule and a configuration for each role.
    Each service warns of an option, section or driver name that nothing reads.
  - |
    ``accel.hypervisor``, ``accel attach`` and ``accel detach`` give VANs to
    libvirt, QEMU and CDI guests, at addresses that survive a rebuild or a move.
    ``accel audit`` compares the ledger, the hardware, Placement and the guests.
  - |
    Agents run unprivileged, with ``accel-privsep`` as their helper. SIGTERM
    finishes or hands over the work in hand. The history is kept for
    ``retention_days``.
  - |
    In an OpenStack cloud, accel publishes its devices to Placement, tells Nova
    when a bind ends, and takes bitstreams from Glance. Unbound requests
    expire, those of deleted servers are released, and an admin can release
    any by force.
  - |
    Idle cards take the types that profiles and pending pods ask for, and FPGA
    regions are offered to Nova whole or by function. See ``docs/reference/supply.md``.
  - |
    ``accel-kube`` serves the same devices to Kubernetes, as a DRA driver and as
    a device plugin for KubeVirt. Idle cards become what pending pods ask for.
  - |
    Bindings prefer a loaded bitstream, one NUMA node and a card already in
    that mode. ``accel explain`` and ``/v2/candidates`` say where a profile fits
    and why not elsewhere, and a weigher gives Nova the same ranking.
  - |
    ``make bench`` measures accel beside Cyborg, and at 10,000 hosts. See
    ``docs/internals/performance.md``.
  - |
    Events can be published as oslo.messaging notifications.
upgrade:
  - |
    ``accel-manage import-cyborg`` takes over Cyborg's profiles, devices and
    live requests, and ``accel-status upgrade check`` checks the result. Unlike
    Cyborg, accel enforces the new policy defaults unless told otherwise. See
    ``docs/guides/from-cyborg.md``.
issues:
  - |
    ``docs/internals/guarantees.md`` says where each promise ends.
  - |
    A card in use offers Nova only the type that it holds. Nova is offered mdevs
    only from release 34.
  - |
    No driver has run on vendor hardware. ``docs/reference/drivers.md`` says what each
    was tested on.
