"""The source tree against the manual: its layers, its names, and the links."""

import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path, PurePosixPath

import pytest

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
SOURCES = {
    PurePosixPath(file.relative_to(ROOT)): file.read_text()
    for top in ("client", "daemon", "plugins", "proto")
    for ending in ("c", "h", "cu")
    for file in sorted(ROOT.glob(f"{top}/**/*.{ending}"))
    if ".pb-c." not in file.name
}


def includes():
    for path, text in SOURCES.items():
        for name in re.findall(r'^#\s*include "(.*)"', text, re.MULTILINE):
            yield path, path.parent / name if path.parent / name in SOURCES else PurePosixPath(name)


def chains():
    """Each is a folder, and the names in it from the lowest layer up."""
    page = (ROOT / "docs/design/architecture.md").read_text()
    section = page.split("## Layers")[1].split("```")[1]
    return [
        (PurePosixPath(folder), [layer.strip("{}").split(",") for layer in chain.split(" < ")])
        for folder, chain in re.findall(r"^(\S+/) +(.*)$", section, re.MULTILINE)
    ]


def level(path, folder, layers):
    for index, names in enumerate(layers):
        for name in names:
            if path.parent == folder if name == "." else path.is_relative_to(folder / name):
                return index
    return None


def test_includes_point_to_lower_layers():
    def is_allowed(path, included):
        levels = [(level(included, *chain), level(path, *chain)) for chain in known]
        return any(None not in pair and pair[0] < pair[1] for pair in levels)

    known = chains()
    crossings = [(path, other) for path, other in includes() if path.parent != other.parent]
    assert len(crossings) > 500
    assert [f"{a} includes {b}" for a, b in crossings if not is_allowed(a, b)] == []


def test_the_layers_name_every_folder_and_form_no_cycle():
    below = defaultdict(set)
    for folder, layers in chains():
        for lower, upper in zip([[], *layers], layers, strict=False):
            for name in upper:
                below[folder / name] |= {folder / other for other in lower}
    TopologicalSorter(below).prepare()
    folders = {path.parent for path in SOURCES if "include" not in path.parts}
    assert folders - below.keys() == set()
    assert [folder for folder in below if not (ROOT / folder).is_dir()] == []


def test_front_ends_reach_the_server_only_through_the_api():
    server = PurePosixPath("daemon/server")
    hidden = {server / name for name in ("scheduler", "models", "workers")}
    seen = [pair for pair in includes() if pair[0].is_relative_to(server / "frontends")]
    assert len(seen) > 50
    assert [f"{a} includes {b}" for a, b in seen if b.parent in hidden] == []


def test_no_files_include_each_other_in_a_cycle():
    """A source file and its header count as one."""
    needs = defaultdict(set)
    for path, included in includes():
        if path.with_suffix("") != included.with_suffix(""):
            needs[str(path.with_suffix(""))].add(str(included.with_suffix("")))
    TopologicalSorter(needs).prepare()


def test_a_tag_means_one_thing_in_all_headers():
    homes = defaultdict(list)
    for path, text in SOURCES.items():
        for tag in set(re.findall(r"\b(?:struct|enum|union) (\w+) \{", text)):
            homes[tag] += [str(path)] * (path.suffix == ".h")
    assert len(homes) > 200
    assert {tag: paths for tag, paths in homes.items() if len(paths) > 1} == {}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    tops = "client|daemon|deploy|plugins|proto|tests|tools"
    paths = re.findall(rf"`((?:{tops})/[\w/.*-]*)", prose(page))
    built = {"tests/kernels/harness"}
    assert [path for path in paths if path not in built and not any(ROOT.glob(path))] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT) for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page})" not in readme] == []
