import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from runkit import StopSignal

STOPS = [getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU")]


@pytest.fixture(autouse=True)
def usual_handlers():
    """The tests may have been started under nohup, or in the background."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in STOPS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("runkit.stop_signal.time", clock)
    return clock


@pytest.mark.parametrize("number", STOPS, ids=lambda number: number.name)
def test_stop_signal_takes_a_signal_delivered_twice_for_one_request(number, clock):
    with StopSignal() as stop:
        assert (stop.requested, stop.exit_code) == (False, 0)
        signal.raise_signal(number)
        clock.now += 0.2
        signal.raise_signal(number)
        assert (stop.requested, stop.exit_code) == (True, 128 + number)
    assert signal.getsignal(number) == signal.SIG_DFL


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_interrupts_when_the_user_insists(number, clock, caplog):
    with StopSignal():
        signal.raise_signal(number)
        clock.now += 2
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)
    assert "quits at once" in caplog.text


def test_stop_signal_keeps_saving_through_a_schedulers_signals(clock):
    with StopSignal() as stop:
        for number in (signal.SIGXCPU, signal.SIGXCPU, signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP, signal.SIGHUP):
            signal.raise_signal(number)
            clock.now += 5
    assert stop.exit_code == 128 + signal.SIGXCPU


def test_stop_signal_leaves_nohup_and_a_programs_own_handler_alone():
    calls = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda *_: calls.append("own"))
    with StopSignal() as stop:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGUSR1)
    assert (stop.requested, calls) == (False, ["own"])


def test_stop_signal_is_inert_off_the_main_thread():
    def work():
        with StopSignal() as stop:
            return stop.requested

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is False
