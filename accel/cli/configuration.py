"""For the commands that read a service's configuration files."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from accel.cli.options import Decorator
from accel.cli.output import say

if TYPE_CHECKING:
    from oslo_config import cfg


def option(meaning: str) -> Decorator:
    return click.option(
        "--config-file",
        "config_files",
        multiple=True,
        type=click.Path(),
        metavar="FILE",
        help=meaning,
    )


def load(files: Sequence[str]) -> "cfg.ConfigOpts":
    from accel.cmd.service import config_check
    from accel.conf import loading

    conf = loading.new()
    loading.parse(conf, [f"--config-file={file}" for file in files], search=False)
    mistakes = (each for each in config_check.check_files(conf) if each.is_mistake)
    say(*(f"Warning: {each.text}" for each in mistakes), err=True)
    return conf
