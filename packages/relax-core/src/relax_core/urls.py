"""URLs whose login or query may hold a secret, which no message may show."""

import base64
import re
from urllib.parse import quote, quote_plus, unquote, unquote_plus, urlsplit


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def shown_url(url: str) -> str:
    """Without its login, query and fragment."""
    return re.split(r"[?#]", re.sub(r"(?<=//)[^/?#]*@", "", url, count=1))[0]


def shown_origin(url: str) -> str:
    """Only its scheme, host and port, for a server whose path may be a secret too."""
    return re.split(r"(?<![:/])/", shown_url(url))[0]


def without_secrets_of(url: str, text: str) -> str:
    """Mask the URL's secrets in a message from a server or an HTTP client, which tend to quote the request."""
    parts = urlsplit(url)
    secrets = [parts.password or parts.username or "", *(pair.split("=", 1)[-1] for pair in parts.query.split("&"))]
    if parts.username or parts.password:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        secrets.append(base64.b64encode(login.encode()).decode())
    plain = {decode(secret) for secret in secrets for decode in (unquote, unquote_plus)}
    spellings = {*secrets, *plain, *(encode(secret) for secret in plain for encode in (quote, quote_plus))}
    for spelling in sorted(filter(None, spellings), key=len, reverse=True):
        # A short value, such as the 1 of ?n=1, is masked only where the request is quoted.
        pattern = re.escape(spelling) if len(spelling) > 3 else rf"(?<=[=:]){re.escape(spelling)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return text
