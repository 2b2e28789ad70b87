"""The package's public names, and what they cost to import. `make lint` checks the order of its layers."""

import subprocess
import sys

import pytest

import fsl_fast


@pytest.mark.parametrize("module", ["fsl_fast.images", "fsl_fast.runtime", "fsl_fast.cli"])
def test_light_modules_import_no_torch(module):
    subprocess.run([sys.executable, "-c", f"import sys, {module}; sys.exit('torch' in sys.modules)"], check=True)


@pytest.mark.parametrize("name", fsl_fast.__all__)
def test_public_names_resolve(name):
    assert getattr(fsl_fast, name).__name__.endswith(name)
