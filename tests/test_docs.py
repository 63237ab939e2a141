"""The examples in the manual work, and its tables list what exists."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import aggbench
from aggbench import specs
from aggbench.aggregators.registry import BUILT_IN
from aggbench.bench.check.suite import FAILED, Suite
from aggbench_cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_valid_options_specs_and_files(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    for line in re.findall(r"(?:^|-m )aggbench (.*)", script.replace("\\\n", ""), re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        if "--step-time stock.json" in line:  # That option reads its file at once.
            words[words.index("stock.json")] = "1s"
        given = main.commands[name].make_context(name, list(words)).params
        for spec in given.get("strategies", ()):
            assert "mean.py" in spec or all(map(aggbench.create, specs.expand(spec)))
        assert all(Path(path).exists() for path in re.findall(r"examples/\w+\.py", line))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((.*?)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_strategy_flag_and_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    flags = [flag for command in main.commands.values() for p in command.params for flag in p.opts]
    modules = [aggbench, aggbench.comm, aggbench.stats, aggbench.training, aggbench.testing]
    modules += [aggbench.codecs, aggbench.errors, aggbench.exchanges, aggbench.feedback]
    modules += [aggbench.kernels]
    exported = [name for module in modules for name in module.__all__]
    names = [*BUILT_IN, *exported, *(flag for flag in flags if flag.startswith("--"))]
    assert not [name for name in names if not re.search(rf"[`.@]{name}\b", manual)]
