"""The `accel` command. Subcommands import what they need when they run, so that help is quick."""

import os
import sys
from typing import Any

import click

from accel.cli import (
    audit,
    bindings,
    bitstreams,
    completion,
    devices,
    discover,
    explain,
    fleet,
    guests,
    history,
    hosts,
    profiles,
    reset_gpu,
    service,
    simulate,
    vans,
)
from accel.cli.exits import ExitStatus, as_command_error
from accel.cli.output import printable, say

SECTIONS: dict[str, list[click.Command]] = {
    "Start": [
        service.demo,
        service.serve,
        simulate.simulate,
        discover.discover,
        completion.completion,
    ],
    "Run the fleet": [
        fleet.fleet,
        hosts.host,
        devices.device,
        reset_gpu.reset_gpu,
        history.history,
        audit.audit,
    ],
    "Bind accelerators": [
        profiles.profile,
        bitstreams.bitstream,
        explain.explain,
        bindings.bind,
        bindings.release,
        bindings.binding,
        vans.van,
    ],
    "Give them to guests": [guests.attach, guests.detach, guests.render],
}


class Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in SECTIONS.items():
            rows = [(f"{each.name:{width}}", each.get_short_help_str(80)) for each in commands]
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
            raise
        except click.ClickException as error:
            # click repeats some of what was typed as it is.
            vars(error)["message"] = printable(error.message)
            raise
        except (KeyboardInterrupt, click.Abort) as error:
            say("", "Aborted!", *getattr(error, "__notes__", ()), err=True)
            ctx.exit(ExitStatus.INTERRUPTED)
        except BrokenPipeError:
            # Or Python's own flush at exit would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(ExitStatus.CLOSED_PIPE)
        except Exception as error:
            if ending := as_command_error(error):
                raise ending from error
            raise


@click.group(
    cls=Commands,
    commands=[command for section in SECTIONS.values() for command in section],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="accel")
def main() -> None:
    """Manage accelerators from discovery to release.

    The service is found through ACCEL_URL and ACCEL_TOKEN, the OS_* variables,
    or a local `accel serve`.
    """
