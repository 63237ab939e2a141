"""The MkDocs hook that makes the home page from the README, and fills in the reference."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import aggbench
from aggbench.aggregators import registry
from aggbench_cli import main

ROOT = Path(__file__).parents[1]


def docstring_of(path: str, **options: Any) -> str:
    """An instruction to mkdocstrings, which reads YAML and therefore JSON."""
    return f"::: {path}\n    options: {json.dumps(options)}"


def commands() -> Iterator[str]:
    root = click.Context(main, info_name="aggbench", terminal_width=88, show_default=True)
    yield f"```text\n{root.get_help()}\n```"
    for name, command in main.commands.items():
        yield f"## {name}\n\n```text\n{click.Context(command, root, name).get_help()}\n```"


def strategies() -> Iterator[str]:
    for title, names in ("Strategies", registry.BUILT_IN), ("Codecs", registry.CODECS):
        yield f"## {title}"
        for name in names:
            cls = registry.Recipe.of(name).cls
            aliases = [alias for alias, target in registry.ALIASES.items() if target == name]
            yield f"### {name}"
            yield from (f"It is also called `{alias}`." for alias in aliases)
            yield docstring_of(
                f"{cls.__module__}.{cls.__name__}",
                members=False,
                show_root_heading=False,
                show_root_toc_entry=False,
            )


def top_level_names() -> Iterator[str]:
    """They are loaded lazily, so mkdocstrings cannot read `__all__` from the source."""
    for name in sorted(aggbench.__all__, key=lambda name: (name.isupper(), name[0].isupper())):
        is_base = name in ("Aggregation", "CompressedAggregation")
        yield docstring_of(f"aggbench.{name}", filters=["!^_", "^_agg"] if is_base else ["!^_"])


def type_of(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name})"
    for key, word in ("anyOf", " or "), ("allOf", " and "):
        if key in schema:
            return word.join(map(type_of, schema[key]))
    if "enum" in schema or "const" in schema:
        return ", ".join(
            f"`{json.dumps(each)}`" for each in schema.get("enum") or [schema["const"]]
        )
    items = schema.get("items")
    array = f"array of {type_of(items)}" if isinstance(items, dict) else "array"
    kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    return " or ".join(array if kind == "array" else kind for kind in kinds)


def rows_of(schema: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in schema.get("properties", {}).items():
        path, inner, notes = prefix + key, value, [value.get("description", "")]
        while isinstance(inner.get("items"), dict):
            path, inner = f"{path}[]", inner["items"]
            notes.append(inner.get("description", ""))
        name = f"**`{prefix}{key}`**" if key in schema.get("required", ()) else f"`{prefix}{key}`"
        yield f"| {name} | {type_of(value)} | {' '.join(notes)} |"
        yield from rows_of(inner, f"{path}.")


def result_file() -> Iterator[str]:
    whole = json.loads((ROOT / "aggbench/analysis/result.schema.json").read_text())
    yield "Keys in bold are required. A case also has those of its file's `kind`."
    for name, schema in {"file": whole, **whole["definitions"]}.items():
        yield f"## {name}\n\n{schema.get('description', '')}"
        for base in schema.get("allOf", ()):
            yield f"It also has the keys of {type_of(base)}."
        rows = "\n".join(rows_of(schema))
        yield f"| key | type | meaning |\n| --- | --- | --- |\n{rows}" if rows else type_of(schema)


GENERATED = {
    "reference/aggbench.md": top_level_names,
    "reference/commands.md": commands,
    "reference/result-file.md": result_file,
    "reference/strategies.md": strategies,
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    generate = GENERATED.get(page.file.src_uri)
    return "\n\n".join([markdown, *generate()]) if generate else markdown
