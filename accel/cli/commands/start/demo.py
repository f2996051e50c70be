"""accel demo"""

import click


@click.command()
def demo() -> None:
    """Hand out the GPUs of a simulated HGX H100 server, and end."""
    from accel.cli.demo_steps import run

    run()
