"""An objective with negligible cost, for measuring the overhead per trial."""


def compute_score(x):
    return (x - 0.3) ** 2
