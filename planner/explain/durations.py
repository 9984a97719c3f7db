"""Lengths of time as people say them."""


def format_duration(seconds: float) -> str:
    """Returns `seconds` in its largest units, such as "0.42 s", "38 s", "4 min 12 s", "1 h 32 min" or "212 h"."""
    if seconds == 0:
        return "0 s"
    if seconds < 0.005:
        return "under 0.01 s"
    if round(seconds, 2) < 1:
        return f"{seconds:.2f} s"
    if round(seconds, 1) < 10:
        return f"{seconds:.1f} s"
    if round(seconds) < 60:
        return f"{round(seconds)} s"
    if round(seconds) < 3600:
        return _format_two_units(round(seconds), "min", "s")
    minutes = round(seconds / 60)
    if minutes < 100 * 60:
        return _format_two_units(minutes, "h", "min")
    return f"{round(seconds / 3600):,} h"


def _format_two_units(count: int, large_unit: str, small_unit: str) -> str:
    """Writes `count` of the small unit, of which 60 make a large one."""
    large, small = divmod(count, 60)
    if small == 0:
        return f"{large} {large_unit}"
    return f"{large} {large_unit} {small} {small_unit}"
