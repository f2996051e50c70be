"""run_tempest.py REPORT [EXCLUDED...]: run cyborg-tempest-plugin, and write the outcomes as JSON.

A test is left out if one of EXCLUDED is a part of its dotted name.
"""

import json
import sys
import unittest
from importlib.metadata import version
from pathlib import Path

import testtools
from cyborg_tempest_plugin.plugin import CyborgTempestPlugin


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def addSuccess(self, test):
        self.passed.append(test.id())


def main(report, *excluded):
    tests_directory, top = CyborgTempestPlugin().load_tests()
    found = testtools.iterate_tests(
        unittest.TestLoader().discover(tests_directory, "test*.py", top)
    )
    chosen, left_out = unittest.TestSuite(), []
    for test in found:
        if set(excluded) & set(test.id().partition("[")[0].split(".")):
            left_out.append(test.id())
        else:
            chosen.addTest(test)

    outcomes = Outcomes()
    chosen.run(outcomes)
    others = outcomes.errors + outcomes.failures + outcomes.skipped
    summary = {
        "version": version("cyborg-tempest-plugin"),
        "passed": outcomes.passed,
        "not_passed": [f"{test.id()}\n{why}" for test, why in others],
        "left_out": left_out,
    }
    Path(report).write_text(json.dumps(summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
