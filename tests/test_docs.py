"""The examples in the manual work, and its tables list what exists."""

import re
import runpy
import shlex
from pathlib import Path

import click
import pytest

import aggbench
from aggbench import specs
from aggbench.aggregators.registry import BUILT_IN
from aggbench.bench.check.suite import FAILED, Suite
from aggbench_cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MANUAL = [page for page in PAGES if page.parent.name != "tutorials"]  # tests/slow runs those.
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in MANUAL
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("code", EXAMPLES)
def test_examples_run_and_their_strategies_pass_the_check(code, tmp_path, pools):
    path = tmp_path / "example.py"
    path.write_text(code)
    if "__main__" in code:
        exec(code, {"__name__": "__main__"})
    for name, value in runpy.run_path(str(path), run_name="example").items():
        strategy = isinstance(value, type) and issubclass(
            value, aggbench.Aggregation | aggbench.Codec
        )
        if strategy and value.__module__ == "example":
            suite = Suite(f"{path}:{name}", 30, pools)
            suite.sizes = [2]
            assert not [str(finding) for finding in suite if finding.status == FAILED]


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_commands_have_valid_options_specs_and_files(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    for line in re.findall(r"(?:^|-m )aggbench (.*)", script.replace("\\\n", ""), re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        if "--step-time stock.json" in line:  # That option reads its file at once.
            words[words.index("stock.json")] = "1s"
        given = main.commands[name].make_context(name, list(words)).params
        for spec in given.get("strategies", ()):
            is_readers_own = ".py:" in spec and "examples/" not in spec
            assert is_readers_own or all(map(aggbench.create, specs.expand(spec)))
        assert all(Path(path).exists() for path in re.findall(r"examples/\w+\.py", line))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https://)(.*?)\)", prose):
        target, _, anchor = link.partition("#")
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_flag_has_help():
    for command in main.commands.values():
        assert command.help
        options = [each for each in command.params if isinstance(each, click.Option)]
        assert not [f"{command.name} {each.opts[0]}" for each in options if not each.help]


def test_every_built_in_has_a_row_in_the_table_of_strategies():
    rows = "".join(re.findall(r"^\|.*", (ROOT / "docs/strategies.md").read_text(), re.MULTILINE))
    assert not [name for name in BUILT_IN if not re.search(rf"`{name}\b", rows)]


def test_every_reference_result_is_cited_itself_or_by_its_folder():
    manual = "".join(page.read_text() for page in PAGES)
    folder = ROOT / "results/reference"
    cited = {*re.findall(r"[\w.-]+(?:/[\w.-]+)*", manual.replace("results/reference/", ""))}
    cited = {name.rstrip(".") for name in cited if "." in name or f"reference/{name}" in manual}
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    assert not [str(path) for path in files if not cited & {*map(str, [path, *path.parents])}]
