---
upgrade:
  - |
    ``[agent] enabled_drivers`` has no default. Without it, ``accel-agent`` stops
    and names the drivers that see cards; it used to publish 16 fake FPGAs, on
    which Nova started servers. ``accel-status upgrade check`` names the hosts
    that publish them. Set the option there before you upgrade their agents.
    ``accel serve`` still defaults to ``fake_driver``, unless ``[placement]`` has
    credentials.
  - |
    Nova is offered mdevs only if its API says that it is 34 or later, because
    an earlier one starts the server without its devices. Units in use stay. Set
    ``[nova] oldest_compute_release`` while compute nodes are older than the
    API, or if ``[nova]`` has no credentials. The check names the hosts whose
    mdevs are withheld.
  - |
    ``accel-kube`` withholds the mdev types that KubeVirt would remove from its
    node. Apply ``etc/kubernetes/accel-kube.yaml`` again before you upgrade it:
    on a node with KubeVirt, it offers no mdevs until it may list ``kubevirts``.
    See ``docs/guides/kubernetes.md``.
  - |
    A release now removes mdevctl's definition of its mdev. Install the systemd
    units again, which let the agent write ``/etc/mdevctl.d``, or such a unit is
    quarantined. Remove what earlier releases left with ``mdevctl undefine``:
    see ``docs/guides/from-cyborg.md``.
  - |
    Nova's unified limits now count each FPGA function of a new server as one
    ``FPGA``, where a group with a bitstream counted as one. Raise
    ``class:FPGA`` if projects relied on that. Existing servers are counted as
    before until they are unshelved or evacuated.
fixes:
  - |
    A server can no longer be started without its device in the minute after a
    failed evacuation, nor on its old host with the handles of the new one, nor
    after one of its requests was released by force. A server whose device is
    lost can now be shelved, which lets the unshelve bind a new one.
  - |
    In a cloud with unified limits, accel registers its ``CUSTOM_ACCEL_*``
    classes in Keystone as unlimited. With Nova's
    ``unified_limits_resource_strategy = ignore``, those boots were refused.
  - |
    The weigher works with Nova before 33.
