"""Real processes with their default timers, on simulated cards and servers of their own.

The clients bind half the time through /v2/bindings, and half as Nova does. Binds must resume after
each fault, and go on during one of an API or a conductor. The long form shuffles every pair of
fault and process until its time is up, holds some faults 22 s longer, and keeps the broker away for
70 s at the end. Each process's log is in pytest's temporary directory.

* No answer is a 500, or contradicts an earlier one.
* When a client sees `Bound`, the card has the unit, and no other guest does.
* Before each release, the handles are the same, and the unit was neither removed nor programmed.
* Within 30 s of the servers' return, nothing is unresolved, withheld, foreign or unavailable.
* Then acknowledged binds are bound, refused and released ones hold nothing, unanswered ones are
  whole or absent, and the cards hold exactly what the ledger does.
"""
