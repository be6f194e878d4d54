"""Numbers as the page prints them, and the way back from a setting's text to its number."""

import json
import math


def number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def as_number(text: str) -> int | float | None:
    """Return the number that a setting's text stands for. Starting from the text keeps a hidden number hidden."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if type(value) in (int, float) and json.dumps(value) == text and abs(value) < math.inf else None


def shortened(text: str) -> str:
    """Round a setting that has many digits, as those that a sweep draws do."""
    value = as_number(text)
    return f"{value:.4g}" if isinstance(value, float) and len(text) > 8 else text
