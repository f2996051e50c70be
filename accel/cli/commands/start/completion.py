"""accel completion"""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that makes a shell complete commands and names.

    \b
    ~/.bashrc:                   eval "$(accel completion bash)"
    ~/.zshrc, after compinit:    eval "$(accel completion zsh)"
    ~/.config/fish/config.fish:  accel completion fish | source
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(ctx.find_root().command, {}, "accel", "_ACCEL_COMPLETE").source())
