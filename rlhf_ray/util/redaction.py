"""Takes secrets out of text before it is shown, sent or stored. `settings/secrets.py` finds those of a job."""

import json
import re
import threading
from urllib.parse import quote

HIDDEN = "***"
LEAST_CHARACTERS = 6  # a shorter value would be found in ordinary text

_URL = re.compile(
    r"(?P<scheme>\b[a-z][a-z0-9+]{1,15}://)(?P<user>[^\s/?#'\"<>]*@)?(?P<place>[^\s?#'\"<>]*)(?P<query>[?#][^\s'\"<>\\]+)?",
    re.IGNORECASE,
)
_lock = threading.Lock()
_stand_ins: dict[str, str] = {}  # by secret, longest first


def remember_secret(secret: str, stand_in: str = HIDDEN) -> None:
    """From now on, `redact` replaces it in this process."""
    global _stand_ins
    secret = secret.strip()
    if len(secret) < LEAST_CHARACTERS:
        return
    with _lock:
        spellings = (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe=""))
        known = dict.fromkeys(spellings, stand_in) | _stand_ins
        _stand_ins = dict(sorted(known.items(), key=lambda item: -len(item[0])))


def known_secrets() -> dict[str, str]:
    """Each with its stand-in, for another process to remember."""
    return dict(_stand_ins)


def without_secrets(text: str) -> str:
    """Without the secrets that were remembered. It suits text such as a prompt, whose own URLs should stay whole."""
    for secret, stand_in in _stand_ins.items():
        text = text.replace(secret, stand_in)
    return text


def redact(text: str) -> str:
    """Without the secrets that were remembered, and without any URL's password and query."""
    return _URL.sub(_bare_url, without_secrets(text))


def _bare_url(url: re.Match[str]) -> str:
    user = f"{HIDDEN}@" if url["user"] else ""
    query = url["query"][0] + HIDDEN if url["query"] else ""
    return url["scheme"] + user + url["place"] + query
