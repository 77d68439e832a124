"""The module that `multiprocessing` runs instead of the user's script in a trial's children."""

from sweep.objectives.function.main_module import restore_main_globals

globals().update(
    {name: value for name, value in restore_main_globals().items() if name != "__spec__"}
)
