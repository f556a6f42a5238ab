import io
import logging
from types import SimpleNamespace

from runkit import Progress, run_main


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_eta_counts_only_work_since_the_resume(capsys, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("runkit.progress.time", clock)
    with Progress(100, start=50) as progress:
        progress.update(50, {})
        clock.monotonic = lambda: 20
        progress.update(60, {"reward": 0.123456})
    assert capsys.readouterr().err == "step 50/100  ETA unknown\nstep 60/100  ETA 0:01:20  reward 0.1235\n"


def test_progress_bar_is_erased_before_a_log_line(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr("os.environ", {"TERM": "xterm", "COLUMNS": "100"})

    def body():
        with Progress(4) as progress:
            progress.update(2, {"[/odd]": 1.5})
            logging.getLogger("runkit").info("saved")

    run_main(body)
    assert "\x1b[2Ksaved\n" in terminal.getvalue()
    assert "step 2/4" in terminal.getvalue()
    assert "[/odd] 1.5" in terminal.getvalue()
