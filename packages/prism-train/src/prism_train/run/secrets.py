"""Keeping credentials out of what a run writes."""

import os
import re
from collections.abc import Mapping
from typing import Any

WITHHELD = "<withheld>"

_NAME = re.compile(
    r"(^|_)(secrets?|passw(or)?d|passphrase|pwd|credentials?|auth|authorization|bearer|cookies?|headers?|dsn)(_|$)"
    r"|(api|access|private|license|licence|subscription|openai|anthropic)_?keys?(_|$)"
    r"|(^|(api|access|auth|hf|hub|session|refresh|github|judge)_?)token$"
)
_LOOKS = re.compile(
    r"://[^/\s]*@|://\S*\?\S*="  # an address with a login or a query
    r"|\b(sk|pk|hf|ghp|gsk|xai|xox.)[-_]\S{8}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)


def is_secret(name: Any, value: Any) -> bool:
    """By its name, its looks, or because a variable such as JUDGE_KEY holds it."""
    if isinstance(value, bool | int | float | None) or name in ("use", "revision"):
        return False
    if _NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(name)).lower()):
        return True
    if not isinstance(value, str) or os.path.exists(value):
        return False
    random = any(not (word.isalpha() or word.isdigit()) for word in re.findall("[A-Za-z0-9]{16,}", value))
    held = (text for variable, text in os.environ.items() if re.search("(KEY|TOKEN|SECRET|PASSWORD)$", variable))
    return bool(random or _LOOKS.search(value)) or any(len(text) >= 8 and text in value for text in held)


def without_secrets(value: Any, name: Any = "") -> Any:
    if is_secret(name, value):
        return WITHHELD
    if isinstance(value, Mapping):
        return {key: without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    return value if isinstance(value, str | int | float | None) else WITHHELD  # an object may print what it holds


def has_secret(value: Any) -> bool:
    return WITHHELD in repr(without_secrets(value))
