"""The `accel` command: in this process, or as a process of its own at a terminal."""

import json
import os
import pty
import select
import subprocess
from contextlib import contextmanager

import click
from click.testing import CliRunner

from accel.cli.main import main
from tests.support.api import eventually


def invoke(line, status=0, *, env, input=None):
    """Run `accel` with these words, check its status, and return its output or parsed JSON."""
    words = line.split() if isinstance(line, str) else [str(word) for word in line]
    done = CliRunner().invoke(main, words, input, env, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return json.loads(done.stdout) if "json" in words and not status else done.output


def completed(line, env):
    """Return what bash would offer at the end of the line."""
    words = {"COMP_WORDS": f"accel {line}", "COMP_CWORD": str(line.count(" ") + 1)}
    env = {**env, **words, "_ACCEL_COMPLETE": "bash_complete"}
    done = CliRunner().invoke(main, env=env, prog_name="accel", catch_exceptions=False)
    assert (done.exit_code, done.stderr) == (0, "")
    return [each.removeprefix("plain,") for each in done.stdout.split()]


def leaf_commands(group=main, path=()):
    """Each command, with the words that lead to it."""
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from leaf_commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


class Terminal:
    def __init__(self, child, screen):
        self.child, self._screen, self.shown = child, screen, b""

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def wait_for(self, text):
        def seen():
            while select.select([self._screen], [], [], 0)[0]:
                self.shown += os.read(self._screen, 65536)
            return text.encode() in self.shown

        try:
            eventually(seen, 60)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in {self.shown!r}") from None


@contextmanager
def at_terminal(*command, env, stdout=None):
    """Run a command with a controlling terminal, so that Ctrl-C can be typed."""
    screen, line = pty.openpty()
    child = subprocess.Popen(
        ["setsid", "--ctty", *command],
        stdin=line,
        stdout=stdout or line,
        stderr=line,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "200", **env},
    )
    with child:
        try:
            yield Terminal(child, screen)
        finally:
            child.kill()
            os.close(screen)
            os.close(line)
