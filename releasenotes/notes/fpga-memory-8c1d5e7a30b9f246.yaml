---
security:
  - |
    An FPGA card's memory survives a release, and the next project could read
    it. Until a region is wiped, it and its functions now go only to the project
    that last used it. See ``docs/guides/fpga.md``.
upgrade:
  - |
    Nova and Kubernetes are no longer offered an FPGA region that nothing wipes,
    from the moment that the API and the conductor are upgraded. Units in use
    stay. ``accel-status upgrade check`` names these regions. On each of their
    hosts, upgrade the agent, and either name a design that overwrites the card's
    memory in ``[agent] wiping_bitstreams``, or set
    ``[agent] allow_unwiped_fpgas = true`` if its tenants may read each other's
    data. If a file in ``blank_bitstreams`` is such a design, move it to the new
    option. Only the waiver lets several projects, or several of Nova's servers,
    have functions of one region. This holds for every driver that offers class
    ``FPGA``, a third party's too, except ``fake_driver``. It also holds for the
    FPGAs that ``pci_driver`` lists, whose only remedy is the waiver.
  - |
    ``accel-manage db upgrade`` looks up which project last used each FPGA. If
    it is interrupted, run it again. A region whose VANs and history were pruned,
    or that several projects use, goes to no new project until it is wiped or
    that is waived. Under an older agent, a region stays with its last project.
fixes:
  - |
    A lookup in the bitstream directory no longer reads every file.
