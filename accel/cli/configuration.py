"""The `--config-file` option, for commands that read a service's configuration."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from accel.cli.options import Decorator
from accel.cli.output import say

if TYPE_CHECKING:
    from oslo_config import cfg


def option(help_text: str) -> Decorator:
    """Return the repeatable `--config-file` option, whose values arrive as `config_files`."""
    return click.option(
        "--config-file",
        "config_files",
        multiple=True,
        type=click.Path(),
        metavar="FILE",
        help=help_text,
    )


def load(files: Sequence[str]) -> "cfg.ConfigOpts":
    """Parse the configuration files, and warn on stderr about mistakes in them."""
    from accel.cmd.service import config_check
    from accel.conf import loading

    conf = loading.new()
    loading.parse(conf, [f"--config-file={file}" for file in files], search=False)
    mistakes = (each for each in config_check.check_files(conf) if each.is_mistake)
    say(*(f"Warning: {each.text}" for each in mistakes), err=True)
    return conf
