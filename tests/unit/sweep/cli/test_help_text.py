"""The help texts from which the command reference is generated."""

import pytest
from typer.main import get_command

from sweep.cli import app

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_command_and_all_its_parameters_have_help_text(name):
    command = COMMANDS[name]
    assert command.help.endswith(".")
    assert [param.name for param in command.params if not (param.help or "").endswith(".")] == []
