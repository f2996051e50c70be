"""The manual's commands, for the tests that run them as they are written.

A block that is fenced as `sh` is meant to be run. `tests/unit/test_manual.py` requires that each
one in a guide is named by a call of `commands`, with literal arguments.
"""

import os
import re
import subprocess
from collections import defaultdict
from contextlib import contextmanager

from tests.support.processes import BIN, ROOT, Process

FENCE_OR_HEADING = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", re.MULTILINE | re.DOTALL)


def sections(page):
    """The `sh` blocks of a page, such as `docs/guides/sharing.md`, by the heading above them."""
    found, heading = defaultdict(str), None
    for language, block, title in FENCE_OR_HEADING.findall((ROOT / page).read_text()):
        heading = title or heading
        if language == "sh":
            found[heading] += block
    return dict(found)


def headings(page):
    """The page's headings, without the comments in its blocks that look like one."""
    return [title for _, _, title in FENCE_OR_HEADING.findall((ROOT / page).read_text()) if title]


def commands(page, *titles):
    """One script of the blocks under these headings, or of the whole page."""
    found = sections(page)
    return "".join(found[title] for title in titles or found)


class Shell:
    """A reader's terminal: `home` is its home and working directory, and `accel` is on its path."""

    def __init__(self, home, **variables):
        ours = ("ACCEL_", "OS_", "XDG_")
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
        self.home = home
        self.env = inherited | {"HOME": str(home), "PATH": f"{BIN}:{inherited['PATH']}"} | variables

    def run(self, script, status=0):
        """Run the script with `bash -e`, check its status, and return the finished process."""
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=self.home,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done


@contextmanager
def simulated(home, machine="default", config=""):
    """A `Shell` whose `accel` finds an `accel serve --simulate` with this machine and options.

    The service takes seconds to start, so run all of a page's commands against one.
    """
    shell = Shell(home)
    (home / "serve.conf").write_text(config)
    options = ["--machine", machine, "--port", 0, "--config-file", home / "serve.conf"]
    serve = Process(home / "serve.log", "accel", "serve", "--simulate", *options, env=shell.env)
    try:
        serve.wait_for("accel is serving")
        yield shell
    finally:
        serve.kill()
