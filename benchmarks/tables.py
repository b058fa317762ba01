"""Prints measurements as Markdown."""


def heading(reference: str) -> None:
    print(f"\n| Work | schemagen | {reference} | Ratio |\n|---|--:|--:|--:|")


def row(work: str, ours: float, reference: float, *, unit: str = "s") -> None:
    digits = {"s": 3 if reference < 1 else 2, "ms": 1}.get(unit, 0)
    figures = f"{ours:.{digits}f} {unit} | {reference:.{digits}f} {unit}"
    print(f"| {work} | {figures} | {ours / reference:.2f} |")
