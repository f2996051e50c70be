"""How far ahead the ledger schedules work. `clock_jumps` takes a later due time for an error."""

from datetime import timedelta

from accel.backoff import Backoff

ORDER_RESEND = Backoff(timedelta(seconds=2), timedelta(seconds=16))
"""Until an order that the agent has not finished is sent again."""
NOVA_EVENT_RESEND = Backoff(timedelta(seconds=1), timedelta(seconds=30))
"""Until Nova is told again how a bind ended."""
NOTIFICATION_LEASE = timedelta(seconds=60)
"""For how long other conductors leave a notification to the one that is sending it."""
PLACEMENT_RETRY = Backoff(timedelta(seconds=1), timedelta(seconds=60))
"""Until a provider that could not be written to Placement is tried again."""
PLACEMENT_LEASE = timedelta(seconds=60)
"""For how long other conductors leave a provider to the one that is writing it."""
PROVIDER_REMOVAL_RETRY = timedelta(seconds=30)
"""Until a provider that could not be deleted from Placement is tried again."""
DEMAND_LEASE = timedelta(seconds=60)
"""For how long a demand of Kubernetes stays with the host that serves it."""
OVERDUE_RECHECK = Backoff(timedelta(seconds=2), timedelta(seconds=60))
"""Until a binding whose lease has ended, and that could not be released, is looked at again."""
USE_CHECK_TIMEOUT = timedelta(seconds=10)
"""For how long after the question an agent's word that a binding's units are unused counts."""
NOVA_SCHEDULING_TIME = timedelta(seconds=30)
"""From the answer to Nova's fetch of a profile until its bind."""
MAX_SUPPLY_WAIT = timedelta(seconds=300)
"""The largest value of the option `supply_wait`."""
