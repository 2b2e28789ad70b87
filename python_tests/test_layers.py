import ast
import subprocess
import sys
from pathlib import Path

import pytest

import fsl_fast

PACKAGE = Path(fsl_fast.__file__).parent
# A part imports only from those before it.
ORDER = [
    *("cores", "csv_cells"),
    *("errors", "files", "progress", "options", "images", "image_files", "sources", "predictor", "runtime"),
    *("interrupts", "distributed", "kernels", "ops", "parts", "data", "backbones", "heads", "adapt", "methods"),
    *("store", "reports", "jobs", "cli", "__main__"),
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "fsl_fast":
            yield from (alias.name for alias in node.names if alias.name in ORDER)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("fsl_fast."):
            yield node.module.split(".")[1]


def test_imports_run_one_way():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = ORDER.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        assert [part for part in imported_parts(path) if ORDER.index(part) > own] == [], path


@pytest.mark.parametrize("module", ["fsl_fast.images", "fsl_fast.runtime", "fsl_fast.cli"])
def test_light_modules_import_no_torch(module):
    subprocess.run([sys.executable, "-c", f"import sys, {module}; sys.exit('torch' in sys.modules)"], check=True)


@pytest.mark.parametrize("name", fsl_fast.__all__)
def test_public_names_resolve(name):
    assert getattr(fsl_fast, name).__name__.endswith(name)
