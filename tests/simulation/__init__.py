"""The real services and drivers in one thread, under faults that a seed decides.

A task can be stopped, or its service killed, before any SQL statement, after any commit, and around
any journal write or call that changes hardware. Transactions interleave as under READ COMMITTED,
with one lock standing for all row locks. So only the race tests on MariaDB and PostgreSQL prove the
quota's lock. There is no Placement, and so no change of a card's type for Nova.

A seed has about 250 steps, and may have:

* Cards: an mdev GPU, Intel FPGAs with one VF or two, a PCI function, NVMe drives, and NVIDIA cards
  with mdevs, VFs or MIG. Every 25th seed has boards of four GPUs under Fabric Manager.
* Clients: bindings and Nova's requests, racing and repeated claims, attachments, moves and
  reprogramming, and guests that open units and write to them.
* An operator, in half of the seeds, who drains and resumes hosts, retries cleanings, marks mdevs
  clean, and forgets hosts and cards.
* Sharing, in every third seed, with twice the steps: quotas that change, pods, evacuations, leases
  whose expiry clients race, and a queue with two conductors.
* Faults of the services: crashes, wrong clocks, a cloned host, a journal that fails, is full or is
  damaged, and a restored database.
* Faults of the hardware: reboots, calls that fail before or after their effect, hang or are
  ignored, cards that are removed, swapped or renumbered, and other software's units.
"""
