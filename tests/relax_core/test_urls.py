import pytest

from relax_core.urls import shown_origin, shown_url, without_secrets_of

URL = "https://me:p%40ss+word@host:8/score?n=1&key=k%2Fey#part"


def test_urls_are_shown_without_login_or_query():
    assert shown_origin(URL) == "https://host:8"
    assert shown_url(URL) == "https://host:8/score"
    assert shown_url("http://[::1]:8/a@b") == "http://[::1]:8/a@b"


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("Cannot POST /score?n=1&key=k%2Fey", "Cannot POST /score?n=***&key=***"),
        ("HTTP 401: 1 wrong key, k/ey", "HTTP 401: 1 wrong key, ***"),
        ("no user has p@ss+word", "no user has ***"),
        ("Basic bWU6cEBzcyt3b3Jk", "Basic ***"),
    ],
)
def test_urls_secrets_are_masked_however_a_server_spells_them(said, shown):
    assert without_secrets_of(URL, said) == shown
