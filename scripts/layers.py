"""Checks that each top-level folder imports only from the layers beneath it."""

import ast
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

CORE = {"schemas", "routing", "matching", "log"}
MAY_IMPORT = {
    "schemas": set(),
    "routing": {"schemas"},
    "matching": {"schemas"},
    "log": {"schemas"},
    "replay": CORE,
    "api": CORE | {"replay"},
    "services": CORE | {"replay", "api"},
    "cli": CORE | {"replay", "api", "services"},
}


def imports(file: Path, package: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def layer_of(name: str) -> str | None:
    """`api/` installs as the root package, so it owns each name that no other folder does."""
    root, second, *_ = *name.split("."), ""
    if root != "routebook":
        return None
    return second if second in MAY_IMPORT else "api"


def breaches(root: Path) -> Iterator[str]:
    for layer, allowed in MAY_IMPORT.items():
        for file in sorted((root / layer).rglob("*.py")):
            path = file.relative_to(root)
            if path == Path("api/__main__.py"):  # `python -m routebook`, which nothing imports
                continue
            package = ".".join(["routebook", *path.parent.parts[layer == "api" :]])
            for line, name in imports(file, package):
                if (other := layer_of(name)) not in {None, layer, *allowed}:
                    yield f"{path}:{line}: {layer}/ may not import {other}/ ({name})"


if __name__ == "__main__":
    sys.exit("\n".join(breaches(Path.cwd())) or print("Import layers hold."))
