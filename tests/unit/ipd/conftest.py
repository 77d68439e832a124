from tests.helpers.illuminant_fixtures import measured_scenes
from tests.helpers.ipd_fixtures import compiler, ipd, make_trainer, sources

__all__ = ["compiler", "ipd", "make_trainer", "measured_scenes", "sources"]
