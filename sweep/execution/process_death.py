"""The exception for the death of an objective's subprocess."""


class TrialProcessDied(BaseException):
    """The trial is treated as having lost its worker, and restarts from its checkpoint.

    It does not derive from `Exception`, so the handlers for an objective's errors do not catch it.
    """
