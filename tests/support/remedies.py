"""Reads and runs the commands that the map and the audit suggest."""

import shlex

import click

from accel.cli.main import main
from tests.support.commands import invoke


def lines(item):
    return [each["command"] for each in item["commands"]]


def parse(line):
    """Return the parameters of an `accel` command as a shell and click read it, or raise."""
    command, words, context = main, shlex.split(line)[1:], click.Context(main)
    while isinstance(command, click.Group):
        command = command.get_command(context, words.pop(0))
    return command.make_context("accel", words, context).params


def run(served, item, containing, **blanks):
    """Run the one command of a problem or finding that has this text, with its blanks filled in."""
    (line,) = (each for each in lines(item) if containing in each)
    words = [blanks.get(word, word) for word in shlex.split(line)[1:]]
    return invoke(words, env={"ACCEL_URL": served.url})
