"""The source tree stays small enough, folder by folder, to find a file in."""

import ast
from collections import Counter

from tests.support.processes import ROOT

MODULES = sorted((ROOT / "accel").rglob("*.py"))


def test_no_folder_has_more_than_twenty_modules():
    sizes = Counter(str(module.parent.relative_to(ROOT)) for module in MODULES)
    assert sizes["accel"] > 0
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def test_each_module_says_what_it_is_for():
    written = [module for module in MODULES if "_pb2" not in module.name]
    assert [each for each in written if not ast.get_docstring(ast.parse(each.read_text()))] == []
