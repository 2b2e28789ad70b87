import pytest

from python_tests import processes


@pytest.fixture(scope="module")
def unbroken(stripes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    processes.run(processes.training(stripes, folder / "run"), FSL_FAST_CACHE=str(folder / "cache"))
    return folder / "run"
