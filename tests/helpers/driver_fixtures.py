"""Fixtures for tests that use the in-process `Driver`."""

import pytest

from tests.helpers.driver import Driver, use_sweep_home


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    """Return one SWEEP_HOME for all tests, since MLflow takes seconds to create its tables."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def home(shared_home):
    with use_sweep_home(shared_home):
        yield shared_home


@pytest.fixture
def driver(home):
    return Driver()


@pytest.fixture
def mirrored(home):
    """Yield a driver that also writes its trials to MLflow."""
    driver = Driver(mirrored=True)
    yield driver
    driver.mirror.stop()
