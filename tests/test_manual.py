"""The README's steps run, and the manual's links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.servers import free_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in ROOT.glob("docs/*.md") if f"docs/{p.name}" not in readme] == []


def test_the_readme_takes_a_newcomer_from_agents_to_an_audit(netops_urls, start_up, tmp_path):
    section = (ROOT / "README.md").read_text().partition("## Use it")[2].partition("\n## ")[0]
    starting, using, python = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    _, init, up = starting.splitlines()
    for port, url in zip((9001, 9002), netops_urls.values(), strict=True):
        init = init.replace(f"http://127.0.0.1:{port}", url)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run(*words):
        return subprocess.check_output(words, cwd=tmp_path, env=env, text=True)

    run("sh", "-ec", init)
    with (tmp_path / "routebook.toml").open("a") as config:
        config.write('\n[matcher]\nmodel = "none"\n')
    web = f"127.0.0.1:{free_port()}"
    options = shlex.split(up.replace("127.0.0.1:8080", web))[2:]
    env["NATS_URL"] = start_up(*options, "--port", "0").ready()

    said = run("sh", "-ec", using)
    assert "Task first went to performance_agent" in said
    assert "1 matched, 0 diverged" in said
    assert run(sys.executable, "-c", python).startswith("connectivity_troubleshooting_agent ")
    assert httpx.get(f"http://{web}/", trust_env=False).status_code == 200
