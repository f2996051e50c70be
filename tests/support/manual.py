"""The manual's commands, for the tests that run them as they are written.

A block that is fenced as `sh` is meant to be run. `tests/unit/test_manual.py` requires that each one
in a guide is named by a call of `commands`, with literal arguments.
"""

import re
from collections import defaultdict

from tests.support.processes import ROOT

FENCE_OR_HEADING = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", re.MULTILINE | re.DOTALL)


def sections(page):
    """The `sh` blocks of a page, such as `docs/guides/sharing.md`, by the heading above them."""
    found, heading = defaultdict(str), None
    for language, block, title in FENCE_OR_HEADING.findall((ROOT / page).read_text()):
        heading = title or heading
        if language == "sh":
            found[heading] += block
    return dict(found)


def commands(page, *headings):
    """One script of the blocks under these headings, or of the whole page."""
    found = sections(page)
    return "".join(found[heading] for heading in headings or found)
