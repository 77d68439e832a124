from tests.helpers.driver_fixtures import driver, home, mirrored, shared_home

__all__ = ["driver", "home", "mirrored", "shared_home"]
