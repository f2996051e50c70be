"""The text and tables that the map is drawn with. What users wrote stays text in them."""

from rich.table import Table
from rich.text import Text

from accel.errors import escape_unprintable


def plain_table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def plain_text(text: str, style: str = "") -> Text:
    """Return styled text that is never parsed as markup, and whose style ends where it does."""
    return Text.assemble((escape_unprintable(text), style))
