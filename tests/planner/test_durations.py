import pytest

from planner.explain.durations import format_duration


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 s"),
        (0.001, "under 0.01 s"),
        (0.42, "0.42 s"),
        (0.999, "1.0 s"),
        (4.26, "4.3 s"),
        (9.97, "10 s"),
        (38.2, "38 s"),
        (59.6, "1 min"),
        (252, "4 min 12 s"),
        (3599.7, "1 h"),
        (5544.9, "1 h 32 min"),
        (7190, "2 h"),
        (212.3 * 3600, "212 h"),
        (1500 * 3600, "1,500 h"),
    ],
)
def test_a_duration_is_rounded_to_its_largest_units(seconds, text):
    assert format_duration(seconds) == text
