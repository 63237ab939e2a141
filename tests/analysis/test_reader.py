"""The files in `files/` were saved by version 1, and must always load. Never change them."""

import json
import re
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from aggbench import trees
from aggbench.analysis import reader, sources
from aggbench.analysis.report import makers, page
from aggbench.errors import InputError
from aggbench_cli import main

FILES = Path(__file__).parent / "files"
KEPT = sorted(FILES.iterdir())
REFERENCE = [
    path
    for path in sorted(Path(__file__).parents[2].glob("results/reference/**/*.json"))
    if "schema_version" in json.loads(path.read_text())  # The others describe networks.
]
RUN = (FILES / "run-1.json").read_text()


@pytest.mark.parametrize("path", KEPT + REFERENCE, ids=lambda path: path.name)
def test_stored_files_load_whole(path):
    stored, schema = json.loads(path.read_text()), files("aggbench.analysis") / "result.schema.json"
    if path in KEPT:
        jsonschema.validate(stored, json.loads(schema.read_text()))
    for before, after in zip(stored["cases"], reader.read(path)["cases"], strict=True):
        assert {k: v for k, v in before.items() if v is not None}.items() <= after.items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings_and_line_ends(tmp_path, encoding):
    (tmp_path / "saved.json").write_bytes(RUN.replace("\n", "\r\n").encode(encoding))
    assert reader.read(tmp_path / "saved.json") == reader.read(FILES / "run-1.json")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (RUN[:900], "truncated or damaged"),
        ("", "empty"),
        ("a,b\n1,2", "not JSON"),
        ('{"benchmarks": []}', "not a result file"),
        (RUN.replace('"schema_version": 1', '"schema_version": 2'), "upgrade aggbench"),
        (RUN.replace('"median_s": ', '"median_s": -'), r"cases\[0\].median_s must be bigger"),
        (RUN.replace('"wire_bytes": ', '"wire_bytes": NaN, "x": '), "NaN"),
        ("[" * 100_000, "nested more than 32"),
        (RUN.replace('"kind"', f'"x": {"[" * 40}{"]" * 40}, "kind"', 1), "nested more than 32"),
    ],
    ids=range(9),
)
def test_damage_is_named(cli, content, cause):
    Path("bad.json").write_text(content)
    with pytest.raises(InputError, match=f"bad.json .*{cause}"):
        reader.read(Path("bad.json"))
    for command in ("compare", "report", "predict"):
        assert re.search(f"bad.json .*{cause}", cli(f"{command} bad.json", status=2).stderr)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(InputError, match="larger than 268,435,456 bytes"):
        reader.read(tmp_path / "huge.json")


DOCUMENTS = [json.loads(path.read_text()) for path in KEPT]
GONE = object()
ODD = [
    GONE,
    None,
    0,
    1,
    -1,
    0.0,
    2.0,
    1e-320,
    1e30,
    10**400,
    True,
    "",
    "ok",
    "x",
    [],
    {},
    [0],
    [[]],
]


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_file_gives_a_result_or_a_clear_error(tmp_path_factory, data):
    original = data.draw(st.sampled_from(DOCUMENTS))
    document, places = json.loads(json.dumps(original)), [p for p, _ in trees.leaves(original)]
    *way, key = data.draw(st.sampled_from(places))[: data.draw(st.sampled_from([3, 9, 9, 2]))]
    holder = document
    for step in way:
        holder = holder[step]
    holder[key] = data.draw(st.sampled_from(ODD))
    if holder[key] is GONE:
        del holder[key]
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(document))
    whole = KEPT[DOCUMENTS.index(original)]
    for command in (f"compare {path}", f"compare {whole} {path}", f"predict {path} --world-size 9"):
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        if result.exit_code and "result file" in result.stderr:
            return
    if result.exit_code == 0 or "train" in result.stderr:
        found = sources.load([path])
        rows = makers.drawable(found)
        assert page.findings_of(found, rows)
        assert all(p.records() for maker in makers.MAKERS.values() for p in maker.panels(found))
