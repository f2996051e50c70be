---
fixes:
  - |
    A Galera cluster may now take accel's writes on several nodes. Before, two
    binds through different nodes could exceed a quota, and a node that lagged
    could give an old answer. One writing node is still faster, because a
    transaction starts again when another node has committed meanwhile.
  - |
    ``https://`` against an API without TLS now fails at once, and the
    ``accel`` command says which scheme to use. Before, it waited for a timeout.
