"""Progress output without a terminal."""

from sweep.reporting import progress


def test_unchanged_task_progress_is_logged_once(monkeypatch, capsys):
    monkeypatch.setattr(progress, "TASK_LOG_INTERVAL_S", -1)
    reporter = progress.ProgressReporter(progress.TerminalDisplay())
    for done_count in (0, 0, 0, 6, 6):
        reporter.show_tasks("Scoring", done_count, 12)
    assert capsys.readouterr().err.splitlines() == ["Scoring: 0 of 12", "Scoring: 6 of 12"]
