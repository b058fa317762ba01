"""Draws schemagen's times as fractions of Orbax's, in SVG."""

from collections.abc import Mapping, Sequence

_LEFT, _TOP, _ROW, _BAR, _SPAN = 260, 84, 36, 14, 380
_COLOURS = {"Orbax's default": "#2f6fb2", "Orbax without compression": "#e08a1e"}


def draw(ratios: Mapping[str, Sequence[float]]) -> str:
    """Each row has a ratio for each of the two ways to run Orbax."""
    unit, bottom = _SPAN / max(1, *map(max, ratios.values())), _TOP + _ROW * len(ratios)
    orbax = _LEFT + unit
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="16" y="26" font-weight="bold">'
        "Time in a fresh process, with every check on, as a fraction of the time of</text>",
        f'<path d="M{orbax:.0f} {_TOP - 6}V{bottom}" stroke="#666" stroke-dasharray="4"/>',
        f'<text x="{orbax:.0f}" y="{_TOP - 12}" text-anchor="middle" fill="#666">1</text>',
    ]
    for number, (name, colour) in enumerate(_COLOURS.items()):
        shapes.append(f'<text x="{16 + 160 * number}" y="50" fill="{colour}">■ {name}</text>')
    for number, (label, pair) in enumerate(ratios.items()):
        top = _TOP + _ROW * number
        shapes.append(f'<text x="{_LEFT - 10}" y="{top + 19}" text-anchor="end">{label}</text>')
        for y, ratio, colour in zip((top, top + _BAR), pair, _COLOURS.values(), strict=True):
            width = round(unit * ratio)
            shapes += [
                f'<rect x="{_LEFT}" y="{y}" width="{width}" height="{_BAR - 1}" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6}" y="{y + 12}">{ratio:.2f}</text>',
            ]
    size = f'width="{_LEFT + _SPAN + 60}" height="{bottom + 12}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    )
    return "\n".join([opening, *shapes, "</svg>", ""])
