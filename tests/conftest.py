import pytest

from align_det.data.datasets.digits import write_digit_scenes
from align_det.ops import host

pytest.register_assert_rewrite("tests.helpers", "tests.training.runs")


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    directory = tmp_path_factory.mktemp("digits")
    write_digit_scenes(directory, train_images=14, val_images=5, size=64, heights=(16, 30))
    return directory


@pytest.fixture
def simulate_accelerator(monkeypatch):
    """Make `can_sync` return False, so that no shape or branch depends on tensor values."""
    monkeypatch.setattr(host, "_is_in_host_memory", lambda tensor: False)


@pytest.fixture(params=["cpu", "accelerator"])
def cpu_and_accelerator(request):
    """Run a test twice: with the CPU's data-dependent indexing, and with an accelerator's masked indexing."""
    if request.param == "accelerator":
        request.getfixturevalue("simulate_accelerator")
