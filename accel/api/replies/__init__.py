"""The shape of every JSON reply. /openapi.json is generated from these, docstrings included.

They are TypedDicts: mypy checks each reply where it is built, and nothing is validated at run time.
"""

# ruff: noqa: F403

from accel.api.replies.audit import *
from accel.api.replies.base import *
from accel.api.replies.bindings import *
from accel.api.replies.discovery import *
from accel.api.replies.fleet import *
from accel.api.replies.history import *
from accel.api.replies.inventory import *
from accel.api.replies.profiles import *
from accel.api.replies.supply import *
