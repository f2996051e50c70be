"""Reads usage through the API."""

ALWAYS = "from=2000-01-01"


def usage(api, by="project", period=ALWAYS):
    """By the values of each line's group, with a space between them: its card and unit hours."""
    lines = api.get(f"/v2/usage?by={by}&{period}")["usage"]
    hours = [(line.pop("card_hours"), line.pop("unit_hours")) for line in lines]
    return dict(zip((" ".join(map(str, line.values())) for line in lines), hours, strict=True))


def usage_of_next_hour(rig, by="project"):
    """What an hour in which nothing happens would add. It leaves the clock as it was."""
    start = rig.ledger.clock().isoformat()
    rig.seconds += 3600
    try:
        return usage(rig.api, by, f"from={start}")
    finally:
        rig.seconds -= 3600
