---
fixes:
  - |
    A VAN that was being reprogrammed when its card and the agent's journal were both lost stayed
    ``Programming`` with no fault. It now becomes ``Lost``, with the reason.
  - |
    An Intel FPGA that lost power between its programming and the creation of its VFs was reported
    ``Bound`` without the function. The bind now fails.
  - |
    After a database was restored, a late report could leave a reprogrammed VAN ``Ready`` with
    another bitstream than its card had.
