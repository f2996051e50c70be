"""accel bitstream"""

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from accel.cli import configuration
from accel.cli.output import connect, format_option, print_json, print_table, say

if TYPE_CHECKING:
    from oslo_config import cfg

    from accel.client import Bitstream

file_argument = click.argument("file", type=click.Path(path_type=Path))


@click.group()
def bitstream() -> None:
    """Inspect, sign, add and list FPGA bitstreams."""


@bitstream.command()
@file_argument
@format_option
def inspect(file: Path, form: str) -> None:
    """Show what a GBS or xclbin file says of itself. It needs no service."""
    from accel.bitstreams import formats, local_file
    from accel.errors import Invalid

    with local_file.open_file(file, _progress) as found:
        described = formats.describe(found.file, file.stem, found.size)
        shown = {"size": found.size, **described, **found.digests(["sha256"])}
        try:
            image = found.header(file.stem)
            fields = ("format", "interface", "function_id", "function_name", "contexts")
            for_binds = {name: getattr(image, name) for name in fields}
        except Invalid as error:
            for_binds = {}
            say(f"Warning: {error}", err=True)
    if form == "json":
        print_json(shown)
    else:
        rows = (for_binds | shown).items()
        print_table(
            ["Field", "Value"], ((k, json.dumps(v) if isinstance(v, list) else v) for k, v in rows)
        )


@bitstream.command()
@file_argument
@click.option(
    "--key",
    required=True,
    type=click.Path(path_type=Path),
    help="A private key in PEM. ACCEL_KEY_PASSPHRASE, or else a prompt, gives its passphrase.",
)
def sign(file: Path, key: Path) -> None:
    """Write a signature to FILE.sig, which `add` stores with the file.

    FILE.sig has one line of HEX_DIGEST:BASE64_SIGNATURE each for SHA-256, SHA-384 and SHA-512. The
    directory uses the first, and Glance the one for its os_hash_algo.

    An Ed25519 key signs the digest's bytes. An ECDSA key (256 bits or more, DER) or an RSA key
    (2048 bits or more, PKCS #1 v1.5) signs the file, as `openssl dgst -sha256 -sign KEY FILE` does.
    """
    from accel.bitstreams import directory_add, local_file, signatures

    try:
        signer = signatures.load_private_key(key, os.environ.get("ACCEL_KEY_PASSPHRASE"))
    except signatures.NeedsPassphrase:
        signer = signatures.load_private_key(
            key, click.prompt("Passphrase", hide_input=True, err=True)
        )
    with local_file.open_file(file, _progress) as found:
        found.header(file.stem)
        text = signatures.sign(signer, found.digests().values())
    target = signatures.path_for(file)
    try:
        directory_add.write_signature(file, text)
    except OSError as error:
        why = f"{target} cannot be written: {error.strerror}."
        raise click.ClickException(why) from error
    say(f"Wrote {target}")


@bitstream.command()
@file_argument
@click.option("--name", help="The default is the file's name without its suffix.")
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Add it to this directory.",
)
@click.option("--glance", is_flag=True, help="Add it to Glance, as the OS_* variables' user.")
@click.option("--public", is_flag=True, help="In Glance, let every project use it.")
@configuration.option("The service's, for its store, size limit and trusted keys.")
@format_option
def add(
    file: Path,
    name: str | None,
    directory: Path | None,
    glance: bool,
    public: bool,
    config_files: Sequence[str],
    form: str,
) -> None:
    """Check a file, and store it with FILE.sig if there is one.

    Unless an option names the store, it is Glance if OS_AUTH_URL is set,
    or else the directory of the local `accel serve`.

    A name that a different file has is refused. Adding the same file again updates its signature
    and properties. Only with --config-file is the signature's key checked. A failure leaves nothing
    behind, but SIGKILL can leave a hidden .partial file or an inactive image, which accel ignores.

    In Glance it sets accel:format, accel:interface, accel:function_id, accel:function_name and
    accel:signature. `list` shows only the images that have an accel: property.
    """
    from accel.bitstreams import directory_add, local_file, rules

    conf = configuration.load(config_files)
    if directory and glance:
        raise click.UsageError("Give --directory or --glance, not both.")
    if not (directory or glance):
        directory = _configured_directory(conf) if config_files else _local_directory()
    if directory and public:
        raise click.UsageError("--public is for Glance; every project may use the directory.")
    if not (directory or os.environ.get("OS_AUTH_URL")):
        raise click.UsageError("Adding to Glance needs OS_AUTH_URL and your other OS_* variables.")

    # By default SIGTERM ends the process at once, and what is half stored would stay.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, before))
    with local_file.open_file(file, _progress) as found:
        new = local_file.check_file(found, name, rules.from_config(conf))
        if directory:
            path, created = directory_add.add(directory, new)
            image_id, where = path.stem, str(path)
        else:
            from accel.client import environment
            from accel.openstack import glance_upload

            image_id, created = glance_upload.upload(
                environment.glance_adapter(), new, public=public
            )
            where = f"image {image_id} in Glance"
    image = new.image
    if form == "json":
        fields = ("digest", "size", "format", "interface", "function_id", "function_name")
        source = "directory" if directory else "glance"
        stored = {"id": image_id, "name": image.id, "source": source, "created": created}
        print_json(stored | {field: getattr(image, field) for field in fields})
    else:
        verb = "was added as" if created else "is already"
        say(f"{file} {verb} {where}{', signed' if image.signature else ''}.")
        say(f"A profile can name it with accel:bitstream_id={image_id}")


@bitstream.command("list")
@format_option
def list_(form: str) -> None:
    """List the bitstreams that you may use, and say why any is unusable."""
    found = connect().bitstreams()
    if form == "json":
        print_json(found)
        return
    rows = (
        (
            each.id,
            each.name,
            each.source,
            each.function_name or each.function_id,
            each.interface,
            each.size,
            _state_text(each),
        )
        for each in found
    )
    print_table(["Id", "Name", "Source", "Function", "Interface", "Bytes", "State"], rows)
    for each in found:
        if each.fault:
            say(f"{each.id}: {each.fault}")


def _state_text(found: "Bitstream") -> str:
    if found.fault:
        return "unusable"
    return "signed" if found.signed else "unsigned"


def _configured_directory(conf: "cfg.ConfigOpts") -> Path | None:
    """Return the configured bitstream directory, or None if the service uses Glance."""
    from accel.openstack import cloud

    return Path(conf.bitstreams.directory) if cloud.uses_bitstream_directory(conf) else None


def _local_directory() -> Path | None:
    """Return the bitstream directory of the local `accel serve`, or None under Keystone."""
    from accel.client import environment

    if environment.uses_keystone():
        return None
    url, own = os.environ.get("ACCEL_URL", "").strip(), environment.local_url()
    if url and url.rstrip("/").removesuffix("/v2") != own.removesuffix("/v2"):
        raise click.UsageError(
            "The service at ACCEL_URL takes no uploads. Say where it keeps bitstreams, with "
            "--directory (STATE_DIR/bitstreams for `accel serve`), --glance or --config-file."
        )
    return environment.default_state_dir() / "bitstreams"


def _progress(chunks: Iterator[bytes], doing: str, size: int) -> Iterator[bytes]:
    """Pass the chunks through, showing a progress bar if stderr is a terminal."""
    hidden = not sys.stderr.isatty()
    with click.progressbar(length=size, label=doing, file=sys.stderr, hidden=hidden) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))
