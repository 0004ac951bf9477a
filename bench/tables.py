"""Figures as Markdown."""

import statistics


def figure(value):
    """Three digits are more than any run can vouch for."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def with_range(values):
    return f"{figure(statistics.median(values))} ({figure(min(values))} to {figure(max(values))})"


def table(headings, rows):
    def line(cells):
        words = (cell if isinstance(cell, str) else figure(cell) for cell in cells)
        return f"| {' | '.join(words)} |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])
