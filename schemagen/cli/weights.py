"""The commands that work on published weights: `map` and `export`."""

import functools
import math
import sys
from argparse import Namespace
from dataclasses import replace

from schemagen.checkpoint.readers import describe
from schemagen.cli import CLEAN
from schemagen.cli.common import candidates, project_of, require_schema, split_list
from schemagen.errors import UsageError
from schemagen.plan import dtypes
from schemagen.schema.checks.subject import Subject, closest_variant
from schemagen.storage.run import Run
from schemagen.weights.draft import Member, TensorSource, draft
from schemagen.weights.export.options import ExportOptions
from schemagen.weights.mapping.resolution import WEIGHTS
from schemagen.weights.published import Published, find_quantized, logical_tensors, open_published

_CHUNK_BYTES = 1 << 22


def run_map(arguments: Namespace) -> int:
    """Prints a draft mapping between published weights and a schema's leaves."""
    schema = require_schema(project_of(arguments), arguments.schema)
    variants = candidates(schema, arguments.variant)
    if variants[0].lock is None:
        raise UsageError(f"A draft needs the leaves of {schema.spec.name}. Run `schemagen lock`.")
    files = open_published(arguments.source)
    published = sum(math.prod(form.shape) for form in files.forms.values())
    subject = min(variants, key=lambda variant: abs(_count_weights(variant) - published))
    if len(variants) > 1:
        print(
            f"This draft is for the variant {subject.variant}, whose number of weights is the "
            "nearest. Choose another with --variant.",
            file=sys.stderr,
        )
    if not _holds_codes(subject):
        files = logical_tensors(files)
    if files.scaled:
        print("The FP8 scales need no entry: an import multiplies them out.", file=sys.stderr)
    lines = [f"    {line}" for line in draft(_source(files), subject.leaves)]
    print("[", *lines, "]", sep="\n")
    print(
        'Check each GUESS, then put the list in `Options(mappings={"hf": [...]})`. Shapes cannot '
        "show a wrong permutation, so compare the model's outputs with the original's.",
        file=sys.stderr,
    )
    return CLEAN


def _count_weights(subject: Subject) -> int:
    return sum(math.prod(leaf.shape) for leaf in subject.leaves if leaf.role in WEIGHTS)


def _holds_codes(subject: Subject) -> bool:
    """Returns whether the model is quantised, and so takes tensors without dequantising them."""
    for leaf in subject.leaves:
        is_code = dtypes.is_integer(leaf.dtype) or leaf.dtype.startswith(("float8", "float4"))
        if is_code and leaf.role in WEIGHTS:
            return True
    return False


def _source(files: Published) -> TensorSource:
    """Describes the published tensors in the form that `draft` takes."""
    tensors = [Member(name, form.shape, form.dtype) for name, form in files.forms.items()]
    quantized = set()
    for name, codes in find_quantized(files).items():
        quantized.update([name, *codes.scales])
    return TensorSource(tensors, quantized, functools.partial(_are_copies, files))


def _are_copies(files: Published, first_name: str, second_name: str) -> bool:
    """Returns whether two tensors of one shape and dtype are equal, as tied weights are.

    Constant tensors do not count, since unrelated ones may both start as zeros or ones.
    """
    if first_name in files.scaled or second_name in files.scaled:
        return False  # Equal quantised values may have different scales.
    first, second = files.tensors[first_name], files.tensors[second_name]
    size = first.stop - first.start
    element_bytes = max(dtypes.BITS.get(first.form.dtype, 8) // 8, 1)
    varies = False
    start = 0
    length = 4096  # Most tensors differ at once, and then cost only a short read.
    while start < size:
        stop = min(start + length, size)
        ours = bytes(first.file.read_range(first.start + start, first.start + stop))
        theirs = bytes(second.file.read_range(second.start + start, second.start + stop))
        if ours != theirs:
            return False
        varies = varies or ours[element_bytes:] != ours[:-element_bytes]
        start = stop
        length = _CHUNK_BYTES
    return varies


def run_export(arguments: Namespace) -> int:
    """Writes a checkpoint as safetensors files, through one of the schema's mappings."""
    from schemagen.weights.export.sources import export_checkpoint

    project = project_of(arguments)
    variants = candidates(require_schema(project, arguments.schema), arguments.variant)
    subject = variants[0]
    if len(variants) > 1:
        stored = describe(Run(arguments.checkpoint).find(None)).manifest.inventory
        subject = closest_variant(variants, stored)
    locked = None
    if subject.lock is not None:
        locked = replace(subject.lock.inventory, leaves=tuple(subject.leaves))
    options = ExportOptions(
        arguments.dtype,
        arguments.like,
        arguments.max_shard_size,
        arguments.adapter,
        arguments.also,
        _paths(arguments.leave_out),
    )
    with project.importable():  # A `Convert` may name functions of the project.
        step = export_checkpoint(
            subject.spec,
            locked,
            arguments.checkpoint,
            arguments.out,
            arguments.mapping,
            options,
            arguments.base,
            arguments.only,
        )
    print(f"Exported {step} to {arguments.out}.", file=sys.stderr)
    return CLEAN


def _paths(flags: list[str]) -> list[str]:
    return [path for flag in flags for path in split_list(flag)]
