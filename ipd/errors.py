"""The exceptions for invalid input, which commands print without a traceback."""


class InputError(ValueError):
    """A setting, argument or input file is invalid.

    The message names the location, the cause and the remedy. Commands exit with status 2.
    """


class UnknownSettingError(InputError):
    """A key matches no setting.

    Attributes:
        key: The dotted path of the unknown setting.
        suggestion: The most similar valid name, or None if no name is similar.
    """

    def __init__(self, key: str, suggestion: str | None = None) -> None:
        super().__init__(key, suggestion)
        self.key, self.suggestion = key, suggestion

    def __str__(self) -> str:
        hint = f" Did you mean {self.suggestion}?" if self.suggestion else ""
        return f"{self.key}: unknown setting.{hint}"
