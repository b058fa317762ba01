"""Finds out whether a checkpoint holds the values that a state has now."""

from schemagen import hosts
from schemagen.arrays import checksums, encodings, regions
from schemagen.checkpoint.restore.composing import read_source
from schemagen.checkpoint.restore.origins import Origin
from schemagen.checkpoint.save.frozen_sums import sum_up
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, spell
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.plan.sources import Source
from schemagen.state import trees
from schemagen.state.flat import Flat
from schemagen.state.survey import Rules


def differing_leaves(rules: Rules, state: object, origin: Origin) -> list[str]:
    """Returns a line for each leaf that differs. All hosts call it together."""
    flat = Flat(state)
    inventory = rules.survey(flat).inventory
    trees.require_concrete(flat.slots, inventory.leaves)
    plan = resolve(Request(rules.spec, origin.inventory_for(rules.spec, inventory), inventory))
    if plan.problems:
        return [str(problem) for problem in plan.problems]
    sources = {path: source for path, source in plan.frozen.items() if source is not None}
    sources |= {load.wanted.path: load.source for load in plan.loads}
    pairs = zip(plan.request.wanted.leaves, flat.slots, strict=True)
    compared = {leaf: slot.value for leaf, slot in pairs if leaf.path in sources and leaf.byte_size}

    def compare(shares: list[dict[Path, checksums.Sums]]) -> list[str]:
        lines = []
        for leaf in compared:
            present = checksums.total_of_first_copies(share[leaf.path] for share in shares)
            if present != _stored_checksum(origin, sources[leaf.path], leaf):
                lines.append(spell(leaf.path))
        return lines

    return hosts.main.agree(lambda: sum_up({x.path: compared[x] for x in compared}), compare)


def _stored_checksum(origin: Origin, source: Source, wanted: Leaf) -> int | None:
    """Reads the array only if the checkpoint has no checksum of it in that form."""
    stored = source.leaf
    is_same_form = not source.parts and stored.dtype == wanted.dtype
    if stored.checksum is not None and (is_same_form or stored.is_checksum_only):
        return stored.checksum
    array = read_source(origin.name, origin.open(), source)
    array = encodings.convert(array, encodings.numpy_dtype(wanted.dtype), lossy=True)
    return checksums.partial_sum(array, regions.whole(wanted.shape), wanted.shape)
