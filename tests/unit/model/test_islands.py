"""Link islands, against a plain search."""

import random

from accel.model.topology import Island, Link, Location, islands


def test_an_island_is_all_that_its_members_reach_over_links_that_either_end_states():
    chance, addresses = random.Random(1), "abcdef"
    for _ in range(200):
        edges = {
            (chance.choice("xy"), chance.choice(addresses), chance.choice([*addresses, None, "z"]))
            for _ in range(chance.randrange(10))
        }
        right = set()
        for kind, start, _ in edges:
            reached = {start}
            for _ in range(len(edges)):
                for each, *ends in edges:
                    if each == kind and "z" not in ends and reached.intersection(ends):
                        reached.update(ends)
            if len(members := sorted(reached - {None})) > 1:
                right.add(Island(kind, tuple(members), None in reached))
        found = islands(
            Location(own, links=tuple(Link(kind, peer) for kind, end, peer in edges if end == own))
            for own in addresses
        )
        assert (set(found), len(found)) == (right, len(right))
