"""Draws schemagen's times as fractions of Orbax's, in SVG."""

from collections.abc import Mapping

LABELS = {
    "schemagen": "schemagen's manager",
    "compressed": "schemagen's manager, `compress=True`",
    "orbax": "Orbax",
    "raw": "plain write + fsync, read",
    "boto3": "plain boto3 upload, download",
}

_LEFT, _TOP, _ROW, _SPAN = 260, 64, 28, 380


def draw(ratios: Mapping[str, float]) -> str:
    unit, bottom = _SPAN / max(1, *ratios.values()), _TOP + _ROW * len(ratios)
    orbax = _LEFT + unit
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="16" y="26" font-weight="bold">'
        "Time with checksums and strict checks, as a fraction of plain Orbax's</text>",
        f'<path d="M{orbax:.0f} {_TOP - 6}V{bottom}" stroke="#666" stroke-dasharray="4"/>',
        f'<text x="{orbax:.0f}" y="{_TOP - 12}" text-anchor="middle" fill="#666">Orbax</text>',
    ]
    for number, (label, ratio) in enumerate(ratios.items()):
        y = _TOP + _ROW * number
        shapes += [
            f'<text x="{_LEFT - 10}" y="{y + 15}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{unit * ratio:.0f}" height="20" fill="#2f6fb2"/>',
            f'<text x="{_LEFT + unit * ratio + 6:.0f}" y="{y + 15}">{ratio:.2f}</text>',
        ]
    size = f'width="{_LEFT + _SPAN + 60}" height="{bottom + 12}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    )
    return "\n".join([opening, *shapes, "</svg>", ""])
