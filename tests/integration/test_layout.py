"""The direction of imports, and that the docs keep up with the code."""

import ast
import contextlib
import graphlib
import importlib
import io
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FEATURES = {"sampling", "calibration", "shift", "selective", "metrics"}
PUBLIC = [
    "",
    ".calibration",
    ".exceptions",
    ".export",
    ".metrics",
    ".model_selection",
    ".monitoring",
    ".plot",
    ".report",
]
LAYERS = [
    {"_arrays"},
    {"_steps", "_saved"},
    {"_seeding", "_torch"},
    {"_model"},
    {"_fit"},
    {"_base", "_step_wrapper", "_predict", "_from_torch"},
    FEATURES,
    {"monitoring", "plot", "model_selection", "export", "_labelling"},
    {"report"},
    {"__init__"},
]


def is_ours(module):
    path = ROOT.joinpath(*module)
    return module[0] == "skuncertain" and (
        path.is_dir() or path.with_suffix(".py").exists()
    )


def imports_of(code, package):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*base, *filter(None, (node.module or "").split(".")))
            # In `from .. import x`, the name may itself be a module or a package.
            inside = [(*module, alias.name) for alias in node.names]
            yield from filter(is_ours, inside)
            if not all(map(is_ours, inside)):
                yield (
                    module
                    if len(module) > 1 or not is_ours(module)
                    else (*module, "__init__")
                )


IMPORTS = {
    path.relative_to(ROOT).with_suffix("").parts: set(
        imports_of(path.read_text(encoding="utf-8"), path.relative_to(ROOT).parts[:-1])
    )
    for path in ROOT.glob("skuncertain/**/*.py")
}


def height(part):
    return next((i for i, layer in enumerate(LAYERS) if part in layer), -1)


@pytest.mark.parametrize("module", sorted(IMPORTS), ids=".".join)
def test_imports_run_one_way(module):
    part = module[1]
    for target in IMPORTS[module]:
        assert part == "_torch" or target[0] not in ("torch", "skorch")
        if target[0] == "skuncertain" and target[1] != part:
            assert height(target[1]) <= height(part)
            assert not {part, target[1]} <= FEATURES


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from .. import shift", "shift"),
        ("from skuncertain import _base", "_base"),
        ("from .. import MLPNet", "__init__"),
        ("from ..shift._priors import estimate_priors", "shift"),
    ],
)
def test_every_form_of_import_is_seen(code, expected):
    (target,) = imports_of(code, ("skuncertain", "_arrays"))
    assert target[:2] == ("skuncertain", expected)
    assert height(expected) > height("_arrays")


def test_export_knows_no_wrapper():
    for module, targets in IMPORTS.items():
        if "export" in module:
            assert not {t[1] for t in targets if t[0] == "skuncertain"} & FEATURES


def test_warnings_go_through_one_function():
    files = [p for p in ROOT.glob("skuncertain/**/*.py") if p.name != "_messages.py"]
    assert not [p for p in files if "warnings.warn(" in p.read_text(encoding="utf-8")]


def test_imports_have_no_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) > set(IMPORTS)


def test_reference_lists_exactly_the_public_names():
    public = {
        f"skuncertain{suffix}.{name}"
        for suffix in PUBLIC
        for name in importlib.import_module("skuncertain" + suffix).__all__
    }
    text = (ROOT / "docs/reference.rst").read_text(encoding="utf-8")
    assert set(re.findall(r"skuncertain[\w.]+$", text, re.MULTILINE)) == public


def test_readme_prints_what_it_shows():
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    code, shown = re.search(
        r"```python\n(.*?)```.*?```text\n(.*?)```", text, re.S
    ).groups()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    # Training rounds differently on other processors, so figures may move a little.
    figure = r"\d+\.\d+"
    assert re.sub(figure, "", printed.getvalue()) == re.sub(figure, "", shown)
    found, expected = (
        map(float, re.findall(figure, t)) for t in (printed.getvalue(), shown)
    )
    assert list(found) == pytest.approx(list(expected), rel=0.25, abs=0.01)
