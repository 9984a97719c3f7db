"""Finds the secrets in a job's settings, and makes the copy of them that may be shown or sent.

We cannot know what a text means to the user's own code or to a tracker, so each such text is hidden. Those that look
like keys are also taken out of errors, logs and reports, where they may turn up again.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from ..util.redaction import HIDDEN, redact, remember_secret
from ..util.trees import flatten, map_values
from ..util.variables import remember_variable, variable_names
from .domains import as_job_key

_PASSED_ON = re.compile(
    r"rewards\.\d+\.(kwargs|judge\.parameters)\..+"
    r"|generation\.environment\.kwargs\..+"
    r"|generation\.tools\.\d+\.(config\..+|mcp\.env\..+|mcp\.command\.[1-9]\d*)"
    r"|trackers\..+",
    re.DOTALL,
)
# Not `answer_key` or `eos_token`, which decide a result.
_SECRET_NAME = re.compile(
    r"(api|access|private|secret|subscription)[-_]?key|secret|passw(or)?d|credential|authorization|cookie"
    r"|(access|auth|api|hf|bearer|session)[-_]?token|(^|[.-])token$",
    re.IGNORECASE,
)
# Names that can be nothing else. A `password` or a `secret_word` may be what a game is about.
_CREDENTIAL_NAME = re.compile(
    r"((api|access|private|secret|subscription)[-_]?key|(access|auth|api|hf|bearer|session)[-_]?token"
    r"|client[-_]?secret|credentials?|authorization|cookie)$",
    re.IGNORECASE,
)
_CREDENTIAL_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)$", re.IGNORECASE)
_SECRET_FLAG = re.compile(r"--?[\w-]*(key|token|secret|passw(or)?d|auth|bearer)", re.IGNORECASE)
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.~-]{12,}|[\w+=~-]{24,}|(sk|hf|ghp)[-_][\w-]{6,}")
_KEY_NAME = re.compile(r"(key|token)s?(\.\d+)?$", re.IGNORECASE)
_LOGIN_NAME = re.compile(r"(^|[._-])(auth|pwd|pw|pass|login|headers?)($|\.)", re.IGNORECASE)
_SURELY_A_KEY = re.compile(
    r"\b(sk|hf|ghp)[-_][\w-]{6,}|^Bearer |^(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=]{24,}$"
    r"|^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
)
_WORDS = re.compile(r"[a-z_. ]+|<.*>")  # such as a column's name, or a special token
_WORDS_OF_A_PATH = re.compile(r"[a-z]+([_.-]([a-z]+|[a-z]?\d{1,3}[a-z]?))*")  # such as get_reward_v2
_LEAST_KEY_CHARACTERS = 16
_LONGER_THAN_A_NAME = 10  # a `key` may also be that of a column, such as `answer`
_ONLY_VARIABLES = re.compile(r"(\$\{env:\w+\})*")


def holds_credential(key: str, text: str) -> bool:
    """Whether a value lets the job in somewhere, going by its name, and so decides nothing about its result."""
    passed_on = _is_passed_on(key, own_algorithm=True)
    if passed_on and _CREDENTIAL_NAME.search(key):
        return True
    return (passed_on or "://" in text) and any(map(_CREDENTIAL_VARIABLE.search, variable_names(text)))


def is_surely_secret(key: str, text: str) -> bool:
    """Whether a value that is about to be written into a job is a key, or a URL with one.

    It is stricter than what is hidden from reports, since the name of a model or a run may look like a key too.
    """
    if key == "data.chat_template":
        return False
    if any(not (_WORDS_OF_A_PATH.fullmatch(part) and f"/{part}" in text) for part in _secrets_in_urls(text)):
        return True
    if not _is_passed_on(key, own_algorithm=False) or key.startswith("trackers."):
        return False
    is_long_key = _KEY_NAME.search(key) and len(text) >= _LEAST_KEY_CHARACTERS and not _WORDS.fullmatch(text)
    return bool(
        _SECRET_NAME.search(key) or _LOGIN_NAME.search(key) or is_long_key or _SURELY_A_KEY.search(text)
    )


def remember_secrets(settings: Mapping[str, Any]) -> None:
    """Tells `redact` of all that these settings hold or name."""
    own_algorithm = _has_own_algorithm(settings)
    previous = ""
    for key, text in flatten(dict(settings)):
        if not isinstance(text, str):
            continue
        for name in variable_names(text):
            remember_variable(name)
        if key.endswith("api_key_env"):
            # The key itself may have been typed in place of its variable's name.
            remember_secret(os.environ.get(text, "" if re.fullmatch(r"[A-Z_][A-Z0-9_]*", text) else text))
        found = list(_secrets_in_urls(text))
        if _is_passed_on(key, own_algorithm):
            # In a command, the word before says what this one is.
            named = _SECRET_NAME.search(key) or _SECRET_FLAG.fullmatch(previous)
            found += _secret_words(
                text, bool(named) or (key.endswith(".key") and len(text) >= _LONGER_THAN_A_NAME)
            )
        for secret in found:
            if not variable_names(secret):
                remember_secret(secret)
        previous = text


def shown_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From settings as they are stored, the copy for a page, a tracker or a message."""
    remember_secrets(settings)
    own_algorithm = _has_own_algorithm(settings)
    return map_values(lambda key, value: shown_value(key, value, own_algorithm), settings)


def shown_value(key: str, value: Any, own_algorithm: bool = False) -> Any:
    passed_on = _is_passed_on(key, own_algorithm)
    if isinstance(value, str):
        return HIDDEN if passed_on and not _ONLY_VARIABLES.fullmatch(value) else redact(value)
    may_be_a_pin = type(value) is int and (abs(value) >= 10**6 or _SECRET_NAME.search(key))
    return HIDDEN if passed_on and may_be_a_pin else value


def _has_own_algorithm(settings: Mapping[str, Any]) -> bool:
    algorithm = settings.get("algorithm")
    return isinstance(algorithm, Mapping) and ":" in str(algorithm.get("name"))


def _is_passed_on(key: str, own_algorithm: bool) -> bool:
    """Whether the value goes to code that is not ours."""
    is_option = key.startswith("algorithm.") and key != "algorithm.name"
    return bool(_PASSED_ON.fullmatch(as_job_key(key))) or (own_algorithm and is_option)


def _secret_words(text: str, named: bool) -> Iterator[str]:
    words = text.split()
    if named and words:  # as in `Bearer KEY`
        yield words[-1]
    for word in words:
        name, equals, value = word.partition("=")
        if equals and (
            _SECRET_NAME.search(name) or _SECRET_FLAG.fullmatch(name) or _LIKE_A_KEY.fullmatch(value)
        ):
            yield value
        elif _LIKE_A_KEY.fullmatch(word) and not word.startswith("-"):
            yield word


def _secrets_in_urls(text: str) -> Iterator[str]:
    """Some services have the key in the path."""
    for url in re.findall(r"\b[a-z][a-z0-9+]{1,15}://\S+", text):
        with suppress(ValueError):
            parts = urlsplit(url)
            if credential := parts.password or parts.username:
                yield from (credential, unquote(credential))
            for name, value in parse_qsl(parts.query):
                if re.search("key|token|sig|code|auth|secret|passw", name, re.I) or _LIKE_A_KEY.fullmatch(
                    value
                ):
                    yield value
            if parts.scheme.startswith("http"):
                yield from filter(_LIKE_A_KEY.fullmatch, parts.path.split("/"))
