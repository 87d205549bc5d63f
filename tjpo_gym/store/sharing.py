"""Keeps secrets, data and their maker's paths out of the files that get shared.

A value that is withheld leaves a mark such as `<withheld secret>` in its place, and whoever needs it asks for it again.
"""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Number
from pathlib import PurePosixPath, PureWindowsPath
from types import CodeType
from typing import Any

import numpy as np

from tjpo_gym.errors import InputError

SECRET = "<withheld secret>"
NOT_EXPORTED = "<withheld from the export>"
MAX_STORED_CHARACTERS = 1000  # A larger collection is data, not a setting.

_MARK = re.compile(r"<withheld [^<>]*>")
_MIN_SECRET_IN_TEXT = 8  # A shorter one may be an ordinary word of an episode.
_SECRET_NAME = re.compile(
    r"secret|pass(word|wd|phrase|code)|credential|cookie|bearer|authoriz|(api|access|private|licen[sc]e)_?(key|token)"
    r"|(^|_)(token|auth|pass|pwd|pw|pat|pin|jwt|sig|signature|session_?id)$"
)
_KEY_NAME = re.compile(r"(^|_)keys?$")  # Also the name of a thing in a game, which is a plain word.
_PLAIN_WORD = re.compile(r"[a-z_]{0,20}")
_HARMLESS_NAME = re.compile(r"(^|_)((eos|bos|pad|stop|end|start|sep)_token|(question|answer|prompt|state|sort)_key)$")
_KNOWN_FORM = re.compile(
    r"\b(?:sk|pk|rk|hf|gh[pousr]|glpat|xox[a-z])[-_](?=[\w-]*[A-Z0-9])[\w-]{12,}|(?<=\bBearer )\S+|(?<=\bBasic )\S{8,}="
)
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")
_USER_OF_A_URL = re.compile(
    r"""(?<=://)(?:[^\s/:"'<>]*:(?!\d+/)[^\s"'<>]+|[^\s/"'<>]+)(?=@)|^[\w.-]+:(?!//)\S+(?=@[\w.-]+(?:[:/(]|$))"""
)
# A name and its value in a query, a connection string, a header, JSON or a command line.
_PAIR = re.compile(
    r"""(?<![\w-])(?=(--[\w-]+(?= )|[\w-]+(?=["']? ?[=:]))["']? ?[=:]? ?"""
    r"""(?:"([^"]*)"|'([^']*)'|(?:Bearer |Basic |Token )?(?!--)([^\s&;"'<]+)))"""
)
_PATH_IN_TEXT = re.compile(r"""(?:^|[\s=,"'])(?:/[\w.-]+/|[A-Za-z]:\\)""")
_LOCAL_URL = re.compile(r"[\w+]+:///")
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+")


def shareable(value: Any, name: str = "", set_aside: dict[str, Any] | None = None) -> Any:
    """Return a setting with a mark for each secret, absolute path, table of data and object in it.

    The paths and the data are put into `set_aside`, under their marks.

    >>> shareable({"size": 7, "api_key": "abc", "url": "https://me:abc@example.com"})
    {'size': 7, 'api_key': '<withheld secret>', 'url': 'https://<withheld secret>@example.com'}
    """
    set_aside = {} if set_aside is None else set_aside
    value = value.to_list() if hasattr(value, "column_names") and hasattr(value, "to_list") else as_plain_data(value)
    if _is_secret(name, value):
        return SECRET
    if isinstance(value, str):
        return _shareable_text(value, name, set_aside)
    if value is None or isinstance(value, Number):
        return value
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return name_of_object(value, may_be_a_class=name == "tools")
    if name and _is_data(value):
        mark = f"<withheld data {_hash(_text_of(value))}>"
        set_aside[mark] = value
        return mark
    if isinstance(value, dict):
        return {key: shareable(part, str(key), set_aside) for key, part in value.items()}
    parts = [shareable(part, name, set_aside) for part in value]
    return parts if isinstance(value, list) else tuple(parts) if isinstance(value, tuple) else set(parts)


def is_withheld(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set) and not _is_table(value):  # Rows are long, and hold no mark.
        return any(map(is_withheld, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_MARK.search(value))


def require_given(arguments: Mapping[str, Any], flag: str) -> None:
    """Ask for the arguments of an environment that a folder does not hold."""
    if missing := {name: value for name, value in arguments.items() if is_withheld(value)}:
        raise InputError(
            f"the folder does not store {', '.join(f'{name} ({value})' for name, value in missing.items())}; "
            f"give that again, as {flag} {' '.join(f'{name}=...' for name in missing)}"
        )


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """Yield the text of each secret that a setting holds."""
    value = as_plain_data(value)
    if isinstance(value, partial):
        yield from secrets_in(value.keywords)
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from secrets_in(part, name if _is_secret(name, value) else str(key))
    elif isinstance(value, list | tuple) and not _is_table(value):
        for part in value:
            yield from secrets_in(part, name)
    elif isinstance(value, str):
        yield from [value] if _is_secret(name, value) else _secrets_in_text(value, name)


def without_secrets(text: str, secrets: Collection[str] = ()) -> str:
    """Take known secrets, also as JSON spells them, and the user and password of any URL out of a text."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_IN_TEXT:
            text = text.replace(secret, SECRET).replace(json.dumps(secret)[1:-1], SECRET)
    return re.sub(r"(?<=://)[^\s/:\\\"'<>]*:[^\s/\\\"'<>]+(?=@)", SECRET, text)


def identity_of(function: Any) -> str:
    """Name a function, with a hash of its code and of the plain values that it reads, to tell it from another."""
    inner = function.func if isinstance(function, partial) else function
    return f"{getattr(inner, '__name__', type(inner).__name__)} {_hash(repr(_essence(function, depth=4)))[:6]}"


def _essence(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, str | Number):
        return value
    if not depth or inspect.ismodule(value) or inspect.isclass(value):
        return getattr(value, "__name__", None)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_essence(constant, depth) for constant in value.co_consts]
    parts: Any = getattr(value, "__dict__", {})
    if isinstance(value, tuple | list | dict):
        parts = value
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.ismethod(value):
        parts = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
        # A global list or dict may be a cache or a log, which grows as it runs.
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        parts += [one for one in named if not isinstance(one, list | dict)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
    listed = parts.values() if isinstance(parts, Mapping) else parts
    return type(value).__name__, [_essence(part, depth - 1) for part in listed]


def as_plain_data(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "gG":  # Python has no long double.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if _HARMLESS_NAME.search(name):
        return False
    if _KEY_NAME.search(name) and isinstance(value, str) and not _PLAIN_WORD.fullmatch(value):
        return True
    is_count = isinstance(value, Number) and name.endswith(("pass", "token", "sig"))  # As in tests_pass=1.
    return bool(_SECRET_NAME.search(name)) and not is_count


def _secrets_in_text(text: str, name: str) -> list[str]:
    users = _USER_OF_A_URL.findall(text)
    found = [*users, *(user.partition(":")[2] for user in users)]
    if name in ("reward", "tools", "program", "revision", "model") or os.path.exists(
        text
    ):  # A hash in those looks like a key.
        return list(filter(None, found))
    found += [value for key, *forms in _PAIR.findall(text) if _is_secret(key, value := "".join(forms))]
    if not _is_absolute(text):
        found += [*_KNOWN_FORM.findall(text), *filter(_looks_random, _LONG_WORD.findall(text))]
    return list(filter(None, found))


def _looks_random(text: str) -> bool:
    """Tell a key from a name such as PickAndPlace2Objects, which is mostly words."""
    in_words = sum(map(len, re.findall("[A-Za-z][a-z]{2,}", text)))
    return in_words < 0.6 * len(text) or len(re.findall(r"\d+", text)) > 3


def _shareable_text(text: str, name: str, set_aside: dict[str, Any]) -> str:
    if _MARK.search(text):
        return text
    if secrets := _secrets_in_text(text, name):
        # One pass, since a short secret may be part of the mark.
        text = re.sub("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))), SECRET, text)
        return SECRET if _has_path(text) else text
    if _has_path(text):
        mark = f"<withheld path {_hash(text)[:8]}>/{PureWindowsPath(text).name}"
        set_aside[mark] = text
        return mark
    return text


def _has_path(text: str) -> bool:
    return _is_absolute(text) or bool(_PATH_IN_TEXT.search(text))


def _is_absolute(text: str) -> bool:
    is_path = PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()
    return (is_path and "\n" not in text) or bool(_LOCAL_URL.match(text))


def _is_table(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(row, Mapping) for row in value)


def _is_data(value: Any) -> bool:
    return _is_table(value) or len(_text_of(value)) > MAX_STORED_CHARACTERS


def _text_of(value: Any) -> str:
    def describe(one: Any) -> Any:
        return sorted(map(str, one)) if isinstance(one, set | frozenset) else name_of_object(one)

    try:
        return json.dumps(value, default=describe, skipkeys=True)
    except (ValueError, RecursionError):
        raise InputError("an argument of the environment is nested too deep, or contains itself.") from None


def name_of_object(value: Any, *, may_be_a_class: bool = False) -> str:
    """Name a function so that it can be imported. Any other object's text may hold its arguments."""
    is_code = inspect.isfunction(value) or (may_be_a_class and inspect.isclass(value))
    if is_code and "<" not in value.__qualname__:  # A lambda or a local function has no such name.
        return f"{value.__module__}:{value.__qualname__}"
    return f"<withheld {type(value).__name__} {_hash(_ADDRESS.sub('', str(value)))[:8]}>"


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()
