"""The manual is short, its guides are run, and what it names exists."""

import ast
import re

from accel.cli.main import main
from tests.support.manual import headings, sections
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
# `test_a`, `functional/test_b.py` or `tests/functional/test_b.py::test_a`
NAMED = re.compile(r"`(?:tests/)?([\w/]*(?:test_\w+|scenarios)\.py)?(?:::)?(test_\w+)?`")
TEMPESTS = "test_create_device_profile_"


def test_each_test_that_the_manual_names_exists():
    tests = ROOT / "tests"
    sources = {f"/{each.relative_to(ROOT)}": each.read_text() for each in tests.rglob("*.py")}
    sources |= {str(each): each.read_text() for each in ROOT.glob("examples/*/test_*.py")}
    named = {
        (page.name, file, name)
        for page in PAGES
        for file, name in NAMED.findall(page.read_text())
        if (file or name) and not name.startswith(TEMPESTS)
    }

    def exists(file, name):
        return any(
            (not file or path.endswith(f"/{file}")) and (not name or f"def {name}(" in text)
            for path, text in sources.items()
        )

    assert any(page == "contributing.md" for page, _, _ in named)
    assert sorted(each for each in named if not exists(*each[1:])) == []


def anchors(page):
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings(page)}


def test_each_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_readme_lists_each_page():
    listed = re.findall(r"\]\((docs/[^)#]*)\)", PAGES[0].read_text().split("## Manual")[1])
    assert sorted(listed) == sorted(str(page.relative_to(ROOT)) for page in PAGES[1:])


def test_each_page_that_other_files_name_exists():
    folders = ("accel/**/*.py", "accel/**/*.js", "benchmarks/*.py", "etc/**/*", "releasenotes/*/*")
    named = {
        (file.name, path)
        for pattern in folders
        for file in ROOT.glob(pattern)
        if file.is_file()
        for path in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", file.read_text())
    }
    assert named
    assert sorted(each for each in named if not (ROOT / each[1]).exists()) == []


def test_the_manual_is_under_32000_words():
    assert sum(len(page.read_text().split()) for page in PAGES) < 32_000


def sections_that_tests_run():
    """Each page and heading that a test passes to `commands`."""
    for file in ROOT.glob("tests/**/*.py"):
        if "tests.support.manual import" not in (source := file.read_text()):
            continue
        for call in ast.walk(ast.parse(source)):
            if isinstance(call, ast.Call) and getattr(call.func, "id", None) == "commands":
                page, *titles = map(ast.literal_eval, call.args)
                yield from ((page, title) for title in titles or sections(page))


def test_each_block_of_commands_is_run_by_a_test():
    pages = [str(page.relative_to(ROOT)) for page in PAGES]
    guides = [page for page in pages if not page.startswith(("docs/reference", "docs/internals"))]
    written = {(page, title) for page in guides for title in sections(page)}
    run = {(page, title) for page, title in sections_that_tests_run() if page in guides}
    assert run == written


def test_the_contributors_page_names_real_files_and_folders():
    page = (ROOT / "docs/internals/contributing.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]+(?:\.py)?)`", page)
    assert len(paths) > 10
    assert [p for p in paths if not ((ROOT / "accel" / p).exists() or (ROOT / p).exists())] == []


def test_each_command_in_the_manual_has_the_options_that_it_is_given():
    wrong, seen = [], 0
    for page in PAGES:
        for line in re.findall(r"(?:^    |^\$ |`)accel ([a-z][^`#|>\n]*)", page.read_text(), re.M):
            command, words, seen = main, line.split(), seen + 1
            while words and words[0] in getattr(command, "commands", ()):
                command = command.commands[words.pop(0)]
            known = {flag for each in command.params for flag in each.opts} | {"--help"}
            unknown_command = words and words[0].islower() and hasattr(command, "commands")
            if unknown_command or set(re.findall(r"(?<![\w-])--[\w-]+", line)) - known:
                wrong.append((page.name, line))
    assert seen > 50
    assert wrong == []
