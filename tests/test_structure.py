"""The package's layers stay apart."""

import ast
import graphlib
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "sfda_lightning"
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imports(module):
    """All that the module imports, anywhere in it: late imports and those for type checkers too."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES or node.module not in FILES else node.module for name in names)


def part(module):
    return ".".join(module.split(".")[:2])


def test_no_import_circle_among_files_or_among_packages():
    files = {module: set(imports(module)) & FILES.keys() for module in FILES}
    assert len(list(graphlib.TopologicalSorter(files).static_order())) == len(FILES) > 100
    packages = {part(module): set() for module in FILES}
    for module, imported in files.items():
        packages[part(module)] |= set(map(part, imported)) - {part(module)}
    order = list(graphlib.TopologicalSorter(packages).static_order())
    layers = [f"sfda_lightning.{name}" for name in ("functional", "target", "fit", "callbacks", "methods", "reporting")]
    assert sorted(layers, key=order.index) == layers


def test_the_description_and_the_losses_import_no_lightning():
    pure = [module for module in FILES if part(module).endswith((".target", ".functional"))]
    assert pure and [name for module in pure for name in imports(module) if name.startswith("lightning")] == []


def test_private_parts_of_lightning_and_torch_are_used_in_one_file():
    private = re.compile(
        r"\b(torch|dist|nn|lightning|trainer|strategy|saver)(\.\w+)*(\.| import )_[a-zA-Z]|fit_loop|_orig_mod"
    )
    assert [module for module, file in FILES.items() if private.search(file.read_text(encoding="utf-8"))] == [
        "sfda_lightning.internals"
    ]
