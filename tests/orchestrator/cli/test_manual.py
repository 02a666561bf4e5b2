"""The manual's links, its coverage of the sweep's keys, and the examples that are complete as they stand."""

import re
import shlex
from pathlib import Path

import rollmill
from tests.perf.harness import ROOT
from tests.test_public_api import describe_settings

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```\w*(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def save_files(page):
    for name, block in BLOCK.findall((ROOT / page).read_text()):
        if name:
            Path(name).write_text(block)


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in links(page):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(PAGES[1:]) - linked == set()


def test_every_key_of_a_sweep_is_described():
    keys = {line.split()[0] for line in describe_settings(rollmill.Sweep)}
    text = prose(ROOT / "docs/sweeps.md") + prose(ROOT / "docs/models.md")
    assert {key for key in keys if f"`{key}`" not in text} == set()


def test_the_readmes_agent_runs_beside_the_built_in_one(cli):
    save_files("README.md")
    code, out, err = cli("run", "sweep.yaml", "--simulate", "--set", "run.workers=0")
    assert code == 0, err
    assert re.findall(r"^strategy=(\S+) +48/48", out, re.MULTILINE) == ["tool-calling", "./agent.py"]


def test_the_example_of_an_environment_works(cli):
    save_files("docs/environments.md")
    commands = re.findall(r"^rollmill ((?:audit|run) .*)", (ROOT / "docs/environments.md").read_text(), re.MULTILINE)
    audit, run = (cli(*shlex.split(command)) for command in commands)
    assert (audit.code, run.code, "15/15" in run.out) == (0, 0, True)
