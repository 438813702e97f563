"""The reference pages, held against the code that they describe."""

import importlib
import inspect
import re
from pathlib import Path

import msgspec
import pytest

from ebbtide.api.config import HeadConfig, ManagerConfig
from ebbtide.api.jobs import Jobs
from ebbtide.api.virtual_clusters import VirtualClusters
from ebbtide.model.options import Options
from ebbtide.node.context import Context
from ebbtide.providers.registry import BUILT_IN, provider_named

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
MODULES = [
    "ebbtide",
    *(f"ebbtide.{name}" for name in ("tune", "dask", "ray", "joblib", "providers")),
]
# Users meet these through other names, and never import them.
UNEXPORTED = {"ebbtide": [Context, Jobs, Options, VirtualClusters]}
# What only ebbtide itself, or the library that a class plugs into, has a use for.
PLUMBING = {
    "Future": "blob fail set_exception set_result settle source stop task when_done",
    "Shared": "immutable",
    "Cluster": "scheduler_comm",
    "Result": "done suggestion",
}
DESCRIBED_IN_A_LINE = {"Backend", "Study", "Cadence", "Launch", "Sighting", "Site", "Stage"}


def section(text, heading):
    """Up to the next heading of the same level. Empty if there is no such heading."""
    level = heading.split()[0]
    return text.partition(f"\n{heading}\n")[2].partition(f"\n{level} ")[0]


def rows(text):
    """The cells of each table row that starts with code."""
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| `")]


def names(text):
    return {name for row in rows(text) for name in re.findall(r"`(\w+)", row[0])}


def public(found):
    return {name for name in found if not name.startswith("_")}


@pytest.mark.parametrize(
    ("heading", "struct"), [("## The head", HeadConfig), ("## Managers", ManagerConfig)]
)
def test_every_key_is_listed_with_its_default(heading, struct):
    table = section((DOCS / "config.md").read_text(), heading)
    assert names(table) == public(struct.__struct_fields__)
    written = {row[0].strip("`"): row[1].strip('`"') for row in rows(table)}
    for field in msgspec.structs.fields(struct):
        if isinstance(field.default, int | float | str):
            assert type(field.default)(written[field.name]) == field.default, field.name


@pytest.mark.parametrize("provider", BUILT_IN)
def test_every_key_of_a_provider_is_on_the_page_that_is_linked(provider):
    table = section((DOCS / "config.md").read_text(), "## Providers")
    [row] = [row for row in rows(table) if row[0] == f"`{provider}`"]
    page = re.search(r"\((\w+\.md)#settings\)", row[2])
    written = names(section((DOCS / page[1]).read_text(), "## Settings")) if page else set()
    assert public(provider_named(provider).Settings.__struct_fields__) <= written


def test_every_environment_variable_is_listed():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    table = section((DOCS / "config.md").read_text(), "## Environment variables")
    assert names(table) == set(re.findall(r"\bEBBTIDE_[A-Z_]+", source))


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_listed(module):
    top = section((DOCS / "api.md").read_text(), f"## `{module}`").partition("\n### ")[0]
    assert names(top) == set(importlib.import_module(module).__all__)


@pytest.mark.parametrize("module", MODULES)
def test_every_public_member_is_listed(module):
    page = section((DOCS / "api.md").read_text(), f"## `{module}`")
    loaded, missing = importlib.import_module(module), set()
    exported = [getattr(loaded, name) for name in set(loaded.__all__) - DESCRIBED_IN_A_LINE]
    for cls in filter(inspect.isclass, exported + UNEXPORTED.get(module, [])):
        own = [base for base in cls.__mro__ if base.__module__.startswith("ebbtide")]
        members = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
        text = section(page, f"### `{cls.__name__}`")
        written = set(re.findall(r"`(\w+)", text)) if cls is Options else names(text)
        unlisted = public(members) - written - set(PLUMBING.get(cls.__name__, "").split())
        missing |= {f"{cls.__name__}.{name}" for name in unlisted}
    assert not missing


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
