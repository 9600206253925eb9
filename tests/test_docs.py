import ast
import inspect
import re
import warnings
from pathlib import Path

import pytest

import dpgrad.accountants
from dpgrad import PrivacyWarning

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_without_a_privacy_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        exec("\n".join(examples(page)), {"__name__": "example"})
    assert not [warning for warning in caught if warning.category is PrivacyWarning]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_reference_names_every_export_with_its_own_arguments():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in {*dpgrad.__all__, *dpgrad.accountants.__all__}:
        assert f"`{name}" in page
    for name, listed in re.findall(r"^\| `(\w+)\(([^`…]+)\)`", page, re.MULTILINE):
        owner = dpgrad if name in dpgrad.__all__ else dpgrad.PrivacyEngine()
        documented = [argument.split("=")[0].lstrip("*") for argument in listed.split(", ") if argument != "*"]
        assert documented == list(inspect.signature(getattr(owner, name)).parameters), name


def defined_names(path):
    """Return the functions and classes of a source file, with each method as "Class.method"."""
    definitions = (ast.FunctionDef, ast.ClassDef)
    names = set()
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, definitions):
            names.add(node.name)
        if isinstance(node, ast.ClassDef):
            names.update(f"{node.name}.{member.name}" for member in node.body if isinstance(member, definitions))
    return names


def test_each_guarantee_leads_to_a_function_and_a_test_that_exist():
    docs = ROOT / "docs"
    enforced = (docs / "guarantee.md").read_text(encoding="utf-8").split("\n## ")[1]
    guarantees = set(re.findall(r"^(\d+)\. ", enforced, re.MULTILINE))
    table = (docs / "auditing.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\d+) \| .* \| (.*) \| (.*) \|$", table, re.MULTILINE)
    assert guarantees
    assert {number for number, _, _ in rows} == guarantees
    for _, functions, tests in rows:
        for cell in (functions, tests):
            links = re.findall(r"\[`([\w.]+)`\]\((.*?)\)", cell)
            assert links, cell
            for name, path in links:
                assert name in defined_names(docs / path), f"{path} does not define {name}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_files_that_a_page_names_exist(page):
    folders = ("accountants", "benchmarks", "dpgrad", "grad_samplers", "scripts", "tests")
    sources = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", page.read_text(encoding="utf-8")):
        assert any(source.endswith(f"/{name}") for source in sources), name
