"""The `accel` command. Subcommands import what they need when they run, so that help is quick."""

import os
import sys
from typing import Any

import click

from accel.cli.commands import (
    apply,
    attach,
    audit,
    bind,
    binding,
    bitstream,
    device,
    explain,
    fleet,
    history,
    host,
    move,
    profile,
    release,
    reset_gpu,
    van,
)
from accel.cli.commands.sharing import quota, token, usage
from accel.cli.commands.start import completion, demo, discover, serve, simulate
from accel.cli.exit_status import ExitStatus, as_command_error
from accel.cli.output import say
from accel.errors import escape_unprintable

SECTIONS: dict[str, list[click.Command]] = {
    "Start": [demo.demo, serve.serve, simulate.simulate, discover.discover, completion.completion],
    "Run the fleet": [
        fleet.fleet,
        host.host,
        move.move,
        device.device,
        apply.apply,
        reset_gpu.reset_gpu,
        history.history,
        audit.audit,
    ],
    "Bind accelerators": [
        profile.profile,
        bitstream.bitstream,
        explain.explain,
        bind.bind,
        release.release,
        binding.binding,
        van.van,
    ],
    "Share them among projects": [token.token, quota.quota, usage.usage],
    "Give them to guests": [attach.attach, attach.detach, attach.render],
}


class Commands(click.Group):
    """The top-level group: it lists commands by section, and turns errors into exit statuses."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in SECTIONS.items():
            rows = [(f"{each.name:{width}}", each.get_short_help_str(80)) for each in commands]
            with formatter.section(title):
                formatter.write_dl(rows)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            # click 8.2 repeats the option as it was typed.
            vars(error)["message"] = escape_unprintable(error.message)
            raise

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """If a subcommand was typed without its group, as in `accel drain`, name the groups."""
        name = args[0]
        meant = [
            f"`accel {group.name} {name}`"
            for group in self.commands.values()
            if isinstance(group, click.Group) and name in group.commands
        ]
        if meant and name not in self.commands and not ctx.resilient_parsing:
            choices = " or ".join(filter(None, [", ".join(meant[:-1]), meant[-1]]))
            ctx.fail(f"No such command {name!r}. Did you mean {choices}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, and turn its errors, Ctrl-C and a closed pipe into exit statuses."""
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
            raise
        except click.ClickException as error:
            # click repeats some of what was typed as it is.
            vars(error)["message"] = escape_unprintable(error.message)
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
