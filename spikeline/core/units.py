"""Parses and formats frame sizes, rates, durations, byte counts and lists of names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sized
from contextlib import suppress
from fractions import Fraction

from spikeline.errors import ParameterError
from spikeline.parameters import format_parameter

MAX_FRAME_SIDE = 16384  # pixels

HERTZ_PER_UNIT = {"": 1, "hz": 1, "fps": 1, "k": 10**3, "khz": 10**3, "mhz": 10**6}
SECONDS_PER_UNIT = {"min": Fraction(60), "s": Fraction(1), "ms": Fraction(1, 10**3), "us": Fraction(1, 10**6)}
READOUTS_PER_UNIT = {"": 1, "k": 10**3}


def _split_quantity(text: object) -> tuple[Fraction, str | None]:
    """Return the magnitude and the lowercase unit, which may be "". The unit is None if `text` is malformed."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?\s*([a-zµ]*)\s*", str(text).lower())
    if not match:
        return Fraction(0), None
    return Fraction(match[1] + (match[2] or "")), match[3].replace("µ", "u")


def parse_size(text: str | tuple[int, int]) -> tuple[int, int]:
    """Return (width, height) in pixels from `text` such as "400x250", or from a pair of integers."""
    sides = re.split(r"\s*[xX*\N{MULTIPLICATION SIGN},]\s*", text.strip()) if isinstance(text, str) else text
    is_pair = isinstance(sides, Sized) and len(sides) == 2
    if not is_pair or not all(str(side).isdecimal() and 1 <= int(side) <= MAX_FRAME_SIDE for side in sides):
        raise ParameterError(
            f"the size {text!r} is not WIDTHxHEIGHT with sides from 1 to {MAX_FRAME_SIDE}, like 400x250"
        )
    return int(sides[0]), int(sides[1])


def parse_rate(text: str | float) -> float:
    """Return read-outs per second from `text` such as "20kHz" or 40000."""
    magnitude, unit = _split_quantity(text)
    if unit not in HERTZ_PER_UNIT or not magnitude:
        raise ParameterError(f"the rate {text!r} is not a positive frequency, like 20kHz or 40000")
    return float(magnitude * HERTZ_PER_UNIT[unit])


def parse_readouts(text: str | int, rate: float | None) -> int:
    """Return a number of read-outs.

    Args:
        text: A count such as 30000 or "30k", or a duration such as "1.5s".
        rate: Read-outs per second, or None if unknown. A duration requires it.
    """
    magnitude, unit = _split_quantity(text)
    if unit in SECONDS_PER_UNIT:
        if rate is None:
            raise ParameterError(
                f"{text!r} is a time, and the recording's rate is not known; give {format_parameter('rate')}"
            )
        return round(magnitude * SECONDS_PER_UNIT[unit] * Fraction(rate))
    if unit not in READOUTS_PER_UNIT or (magnitude * READOUTS_PER_UNIT[unit]).denominator != 1:
        raise ParameterError(f"{text!r} is neither a whole number of read-outs nor a time like 1.5s or 20ms")
    return int(magnitude * READOUTS_PER_UNIT[unit])


def parse_seconds(text: str | float) -> float:
    """Return a positive duration in seconds, from a number of seconds or from `text` such as "10s" or "500ms"."""
    magnitude, unit = _split_quantity(text)
    if (unit := "s" if unit == "" else unit) not in SECONDS_PER_UNIT or not magnitude:
        raise ParameterError(f"{text!r} is not a positive duration, like 10s or 500ms")
    return float(magnitude * SECONDS_PER_UNIT[unit])


def parse_bytes(text: str | float) -> int:
    """Return a byte count from a number, or from `text` with a unit, such as "4GB", "512MiB" or "4Gi"."""
    from pydantic import ByteSize, TypeAdapter, ValidationError  # too slow to import at start-up

    if isinstance(text, int | float) and math.isfinite(text):
        return int(text)
    # Split first: ByteSize matches only a prefix and requires no unit, so it reads "4,5GB" and "4" as 4 bytes.
    magnitude, unit = _split_quantity(text)
    if unit:
        with suppress(ValidationError):
            unit += "b" if unit.endswith("i") else ""
            return int(TypeAdapter(ByteSize).validate_python(f"{float(magnitude):.12f}{unit}"))
    raise ParameterError(f"{text!r} is not an amount of memory, like 4GB or 512MiB")


def parse_names(names: str | Iterable[str]) -> list[str]:
    """Return `names` as a list. A string is split at commas."""
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)


def format_bytes(count: float) -> str:
    """Return `count` bytes with three significant digits and a decimal unit, such as "15.1 kB"."""
    exponent = sum(count >= 999.5 * 1000**power for power in range(5))
    return f"{count / 1000**exponent:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[exponent]}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_control_characters(line: str) -> str:
    """Replace the non-printable characters of `line`. Text from an untrusted store may hold terminal escape codes."""
    return "".join(character if character.isprintable() else "?" for character in line)
