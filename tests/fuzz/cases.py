"""Requests from schemathesis."""

from functools import cache

import hypothesis
import schemathesis
from schemathesis import GenerationMode

# Invalid ones are slow to draw, and most of those at the limits are invalid too.
WEIGHTS = {GenerationMode.POSITIVE: 10, GenerationMode.NEGATIVE: 2, None: 8}
FAVOURED = {"POST /v2/bindings": 15}
"""Every run must reach the hardware."""


class Cases:
    """Valid ones, invalid ones, and those at each limit of the schema."""

    def __init__(self, document, batch):
        self.schema = schemathesis.openapi.from_dict(document)
        self.schema.config.generation.update(with_security_parameters=False)
        self.operations = [each.ok() for each in self.schema.get_all_operations()]
        self._by_label = {each.label: each for each in self.operations}
        self._limits = cache(self._at_the_limits)
        self._batch, self._unused = batch, {}

    def next(self, chance):
        weights = [FAVOURED.get(each.label, 3 if each.body else 1) for each in self.operations]
        (operation,) = chance.choices(self.operations, weights)
        (mode,) = chance.choices(list(WEIGHTS), WEIGHTS.values())
        unused = self._unused.setdefault((operation.label, mode), [])
        if not unused:
            unused += (
                _draw(operation, mode, chance, self._batch)
                if mode
                else self._limits(operation.label)
            )
            chance.shuffle(unused)
        return unused.pop() if unused else self.next(chance)

    def _at_the_limits(self, label):
        cases = self.schema.iter_coverage_cases(
            self._by_label[label],
            generation_modes=list(GenerationMode),
            generation_config=self.schema.config.generation,
        )
        return list(cases)


def _draw(operation, mode, chance, batch):
    drawn = []

    @hypothesis.seed(chance.getrandbits(64))
    @hypothesis.settings(
        max_examples=batch if mode is GenerationMode.POSITIVE else batch // 3,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(mode))
    def collect(case):
        drawn.append(case)

    try:
        collect()
    except hypothesis.errors.Unsatisfiable:  # It takes nothing that could be invalid.
        assert mode is GenerationMode.NEGATIVE
    return drawn
