---
fixes:
  - |
    A VAN that was being reprogrammed when its card and the agent's journal were both lost stayed
    ``Programming`` with no fault. It now becomes ``Lost``, with the reason.
