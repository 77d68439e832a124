import os
from pathlib import Path

import pytest
from hypothesis import settings

from ipd.runtime import tune_garbage_collector
from sweep import environment

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

environment.configure_libraries()
tune_garbage_collector()
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"  # `make test-long` downloads the models that tests use
# Tests run in parallel processes, and threads that busy-wait for a core would slow all of them.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

ROOT = Path(__file__).parent.parent
SUITE_ORDER = ("e2e", "integration", "unit")


def pytest_configure(config):
    """Add Optuna's warning filter here, since machines without Optuna also read pyproject.toml."""
    config.addinivalue_line("filterwarnings", "ignore::optuna.exceptions.ExperimentalWarning")


def pytest_collection_modifyitems(items):
    """Start the slowest suites first, since each file runs in one process."""
    items.sort(key=lambda item: SUITE_ORDER.index(item.path.relative_to(ROOT / "tests").parts[0]))


@pytest.fixture(scope="session")
def shared_data():
    """Return the directory of third-party data sets, which is not part of the repository."""
    directory = Path(os.environ.get("IPD_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("third-party data sets not found; set IPD_TEST_DATA to their directory")
    return directory


@pytest.fixture
def page():
    from tests.helpers.browser import open_browser_page

    with open_browser_page() as page:
        yield page


@pytest.fixture
def users(tmp_path):
    """Yield a factory of `User` objects, and stop their processes after the test."""
    from tests.helpers.harness import User

    created_users = []

    def create_user(stack=None):
        created_users.append(User(tmp_path / f"user{len(created_users)}", stack))
        return created_users[-1]

    yield create_user
    for user in created_users:
        user.close()
