"""Quantities as people read them."""


def with_prefix(value: float, unit: str) -> str:
    """Such as `1.25 TFLOP`."""
    return _scaled(value, 1000, [f"{prefix}{unit}" for prefix in ("", *"kMGTPE")])


def in_bytes(size: float) -> str:
    """Such as `11.2 GiB`."""
    return _scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def in_seconds(seconds: float) -> str:
    """Such as `35.1 ms`."""
    return _scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"])


def _scaled(value: float, base: int, units: list[str]) -> str:
    power = next((n for n in range(len(units)) if value < base ** (n + 1)), len(units) - 1)
    value /= base**power
    return f"{value:.0f} {units[power]}" if value >= 100 else f"{value:.3g} {units[power]}"
