import logging

import pytest

from runkit import UsageError, run_main


def raising(error):
    def body():
        raise error

    return body


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [
        (UsageError("bad key"), 2, "error: bad key"),
        (FileNotFoundError("no data"), 2, "error: no data"),
        (RuntimeError("diverged"), 1, "error: diverged"),
        (OSError(5, "Input/output error"), 1, "error: [Errno 5] Input/output error"),
        (OSError(30, "Read-only", "run/x"), 1, "error: run/x: Read-only. Write to another folder."),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_entry_turns_errors_into_a_line_and_a_code(capsys, error, code, line):
    assert run_main(raising(error), usage_errors=(FileNotFoundError,), failures=(RuntimeError,)) == code
    assert capsys.readouterr().err == line + "\n"


def test_entry_lets_bugs_through():
    with pytest.raises(ValueError, match="bug"):
        run_main(raising(ValueError("bug")))


def test_entry_returns_the_code_of_the_body():
    assert (run_main(lambda: None), run_main(lambda: 143)) == (0, 143)


def test_entry_logs_our_info_and_others_warnings_once(capsys):
    def body():
        logging.getLogger("relax_core.bus").info("ours")
        logging.getLogger("library").info("chatter")
        logging.getLogger("library").warning("careful")

    run_main(lambda: None)
    run_main(body)
    assert capsys.readouterr().err == "ours\nwarning: careful\n"
