---
fixes:
  - |
    A GPU that NVIDIA's driver did not take back after passthrough was counted as released, and
    then offered no vGPU. It is now quarantined, and its release is retried.
  - |
    After a database is restored, a unit whose card is both missing and unknown to the backup is now
    shown as a unit without an owner. It used to stay in the agent's journal unseen.
