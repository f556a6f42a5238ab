import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from runkit import StopSignal


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_asks_first_and_then_interrupts(number, caplog):
    before = signal.getsignal(number)
    with StopSignal() as stop:
        assert signal.getsignal(number) != before
        assert (stop.requested, stop.exit_code) == (False, 0)
        signal.raise_signal(number)
        assert (stop.requested, stop.exit_code) == (True, 128 + number)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)
    assert "quits at once" in caplog.text
    assert signal.getsignal(number) == before


def test_stop_signal_is_inert_off_the_main_thread():
    def work():
        with StopSignal() as stop:
            return stop.requested

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is False
