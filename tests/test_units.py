import pytest
from hypothesis import given
from hypothesis import strategies as st

from aggbench import units
from aggbench.errors import InputError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("4k", 4096),
        ("4KiB", 4096),
        (" 4 kB", 4000),
        ("1.5MiB", 3 << 19),
        ("100mb", 10**8),
    ],
)
def test_sizes(text, size):
    assert units.parse_size(text) == size


def test_a_sweep_includes_both_ends():
    assert units.parse_sizes("4k..100kB") == [4096, 16384, 65536, 100_000]


@pytest.mark.parametrize("text", ["", "0", "-4k", "4 furlongs", "1MiB..4KiB", "4k..", "1e999"])
def test_bad_sizes(text):
    with pytest.raises(InputError):
        units.parse_sizes(text)


@given(st.integers(1, 10**6), st.sampled_from([1, 1000, 1024, 2**20]))
def test_a_size_s_name_reads_back(count, unit):
    assert units.parse_size(units.size_name(count * unit)) == count * unit


def test_figures_have_three_digits():
    assert [*map(units.format_seconds, [9.9996e-4, 0.01234, 2e-6, 75])] == [
        "1.00 ms",
        "12.3 ms",
        "2.00 µs",
        "75.0 s",
    ]
    assert [*map(units.format_bytes, [0, 999, 102_228_128])] == ["0 B", "999 B", "102 MB"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("150s", 150), ("10m", 600), ("2 Minutes", 120), ("1.5h", 5400)],
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds
