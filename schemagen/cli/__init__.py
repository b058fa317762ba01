"""The `schemagen` command. It parses the arguments, and imports only the subcommand that runs."""

import argparse
import gc
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NoReturn

from schemagen import errors

CLEAN, FINDINGS, USAGE, COULD_NOT_RUN = range(4)

_PROJECT = (
    "the project's root (default: the nearest folder, from here upwards, with a pyproject.toml "
    "or schemas/)"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="schemagen",
        description="Compile and check the schemas of JAX training states.",
        epilog="Exit codes: 0 clean, 1 findings, 2 usage, 3 could not run.",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument("--project", metavar="DIR", help=_PROJECT)
    verbs = parser.add_subparsers(dest="verb", metavar="VERB")

    def verb(
        name: str, purpose: str, formats: Sequence[str] = ("text", "json", "github")
    ) -> argparse.ArgumentParser:
        sub = verbs.add_parser(name, help=purpose, description=purpose)
        sub.add_argument("--project", metavar="DIR", default=argparse.SUPPRESS, help=_PROJECT)
        if formats:
            sub.add_argument("--format", choices=formats, default="text", help="the output format")
        return sub

    init = verb("init", "write a starter schema", ())
    init.add_argument(
        "factory",
        nargs="?",
        metavar="module:function",
        help="fit the schema to the state that this function builds",
    )
    init.add_argument("--name", default="training", help="the schema's name (default: %(default)s)")
    init.add_argument(
        "--from",
        dest="run",
        metavar="RUN",
        help="make the schema read and write this Orbax run's checkpoints",
    )
    build = verb("build", "generate a module from each schema")
    lock = verb("lock", "trace each schema's factory, and record its leaves")
    for writer in (build, lock):
        writer.add_argument("--check", action="store_true", help="print the diff, write nothing")
    lint = verb("lint", "check the schemas, their locks and the generated code")
    lint.add_argument("--list-rules", action="store_true", help="print the rules")
    breaking = verb("breaking", "check that checkpoints from a git ref still restore")
    breaking.add_argument(
        "--against", required=True, metavar="REF", help="a git ref, such as origin/main"
    )
    breaking.add_argument(
        "--retire",
        action="append",
        default=[],
        metavar="NAME",
        help="a schema, or SCHEMA/VARIANT, removed on purpose",
    )
    show = verb("show", "print a schema, a checkpoint, a run or a folder of runs", ("text", "json"))
    show.add_argument("subject", metavar="SCHEMA|CHECKPOINT")
    show.add_argument("--leaves", action="store_true", help="list every leaf")
    verify = verb("verify", "check a checkpoint or a whole run against its checksums")
    verify.add_argument("checkpoint", metavar="CHECKPOINT")
    verify.add_argument(
        "--schema", metavar="NAME", help="also print how this schema would restore each checkpoint"
    )
    diff = verb("diff", "list the leaves in which two checkpoints differ", ("text", "json"))
    diff.add_argument("a", metavar="A", help="a checkpoint, or a run for its latest")
    diff.add_argument("b", metavar="B")
    diff.add_argument(
        "--values",
        action="store_true",
        help="measure how much each leaf differs, and list the most changed first",
    )
    health = verb("health", "find when and where a run's training went wrong", ("text", "json"))
    health.add_argument("run", metavar="RUN")
    health.add_argument(
        "--plot", metavar="FILE", help="also draw the modules and metrics, as in health.png"
    )
    rollback = verb("rollback", "set aside the checkpoints of a run that come after a step", ())
    rollback.add_argument("run", metavar="RUN")
    rollback.add_argument("step", metavar="STEP", type=int)
    _add_commit_file(rollback)
    export = verb("export", "write a checkpoint as safetensors, through a mapping", ())
    export.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run for its latest"
    )
    export.add_argument("out", metavar="OUT", help="a folder that holds no weights yet")
    export.add_argument(
        "--mapping", metavar="NAME", help="the mapping to use, if the schema has several"
    )
    export.add_argument(
        "--dtype",
        help="the type of floating tensors, or `source` with --like (default: each leaf's own)",
    )
    export.add_argument(
        "--like",
        metavar="SOURCE",
        help="published weights whose config, tokenizer and skipped tensors are copied",
    )
    export.add_argument(
        "--also",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help="more files of --like to copy",
    )
    export.add_argument(
        "--leave-out",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATH",
        help="leaves whose trained values the export may lack",
    )
    export.add_argument(
        "--only", metavar="PATH", help="export this subtree, such as an EMA, without its prefix"
    )
    export.add_argument("--adapter", action="store_true", help="write only the adapters, for PEFT")
    export.add_argument("--base", metavar="SOURCE", help="the Frozen weights (default: --like)")
    export.add_argument(
        "--max-shard-size", default="5GB", help="the size limit of each file (default: %(default)s)"
    )
    draft = verb("map", "print a draft mapping between published weights and a schema", ())
    draft.add_argument("source", metavar="SOURCE", help="a file, a folder or hf://org/name")
    for mapped in (export, draft):
        mapped.add_argument("--schema", metavar="NAME", required=True)
    for sized in (verify, export, draft):
        sized.add_argument(
            "--variant",
            metavar="NAME",
            help="the schema's variant (default: the one that best fits the checkpoint or weights)",
        )
    copy = verb("copy", "copy one checkpoint to another run, with its Frozen values", ())
    average = verb("average", "write the mean of several checkpoints' Params to another run", ())
    prune = verb("prune", "delete the checkpoints that a retention policy does not keep", ())
    _add_sharing_options(copy, average, prune)
    _add_resume_options(verb("check-resume", "check that a killed trainer resumes exactly", ()))
    return parser


def _add_sharing_options(
    copy: argparse.ArgumentParser, average: argparse.ArgumentParser, prune: argparse.ArgumentParser
) -> None:
    copy.add_argument("source", metavar="RUN_OR_STEP", help="a checkpoint, or a run for its latest")
    copy.add_argument(
        "--only", metavar="NAMES", help="copy only these collections or roles, such as params,aux"
    )
    copy.add_argument(
        "--base",
        metavar="BASE",
        help="the checkpoint or weights with Frozen values that the run lacks",
    )
    for parser in (average, prune):
        parser.add_argument("run", metavar="RUN")
    for parser in (copy, average):
        parser.add_argument("out", metavar="OUT", help="the run that gets the checkpoint")
        parser.add_argument("--compress", action="store_true", help="compress the arrays with Zstd")
        parser.add_argument(
            "--with-config",
            action="store_true",
            help="keep the strings in the run's config (default: replace each with a digest)",
        )
    average.add_argument(
        "--schema",
        metavar="NAME",
        help="the schema that says which leaves are Params, if schemagen did not save the run",
    )
    which = average.add_mutually_exclusive_group(required=True)
    which.add_argument("--last", type=int, metavar="N", help="the latest N checkpoints")
    which.add_argument(
        "--steps", metavar="NUMBERS", help="the checkpoints to average, such as 100,200,300"
    )
    prune.add_argument("--keep", type=int, metavar="N", help="keep the latest N checkpoints")
    prune.add_argument(
        "--keep-every", type=int, metavar="N", help="keep checkpoints whose step is a multiple of N"
    )
    prune.add_argument(
        "--keep-best",
        action="append",
        default=[],
        metavar="METRIC[:N][:min|max]",
        help="keep the N checkpoints with the lowest value, or with the highest",
    )
    prune.add_argument(
        "--forget-policy",
        action="store_true",
        help="also delete the best checkpoints and milestones that the run keeps",
    )
    prune.add_argument(
        "--set-aside", action="store_true", help="also delete folders such as 16.rolled-back"
    )
    prune.add_argument(
        "--thin",
        action="store_true",
        help="delete the OptState of checkpoints that stay only as milestones or best ones",
    )
    prune.add_argument("--dry-run", action="store_true", help="print what would go, delete nothing")
    for parser in (copy, average, prune):
        _add_commit_file(parser)


def _add_commit_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--commit-file",
        action="store_true",
        help="commit by a marker file, on a mount that cannot rename a folder",
    )


def _add_resume_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- python train.py --workdir {run}"
    parser.add_argument(
        "--at",
        type=int,
        metavar="STEP",
        help="kill after the checkpoint of this step (default: a middle one)",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="a metric or an extra to leave out of the comparison",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=3600,
        metavar="SECONDS",
        help="the time limit for each start of the command (default: %(default)s)",
    )
    parser.add_argument("--keep", action="store_true", help="keep the runs and their output")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="the command that trains, with {run} for the folder that it saves in",
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with `argv`, prints any error, and returns the exit code."""
    parser = _parser()
    arguments = parser.parse_args(_attach_refs(sys.argv[1:] if argv is None else argv))
    if arguments.version:
        from importlib import metadata

        print("schemagen", metadata.version("schemagen-jax"))
        return CLEAN
    if arguments.verb is None:
        parser.print_help(sys.stderr)
        return USAGE
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            code = _command(arguments.verb)(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Keep the flush at exit from failing again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_RUN
    except (errors.SchemagenError, OSError) as error:
        print(errors.printable_lines(f"schemagen: {error}"), file=sys.stderr)
        return _exit_code(error)


def _command(verb: str) -> Callable[[argparse.Namespace], int]:
    """Imports the module that holds `verb`, and returns its function `run_<verb>`."""
    module: ModuleType
    if verb in ("build", "lock", "lint", "breaking"):
        from schemagen.cli import schemas as module
    elif verb in ("diff", "prune", "rollback", "copy", "average"):
        from schemagen.cli import runs as module
    elif verb in ("map", "export"):
        from schemagen.cli import weights as module
    elif verb == "init":
        from schemagen.cli import init as module
    elif verb == "show":
        from schemagen.cli import show as module
    elif verb == "health":
        from schemagen.cli import health as module
    elif verb == "verify":
        from schemagen.cli import verify as module
    else:
        from schemagen.cli import check_resume as module
    command: Callable[[argparse.Namespace], int] = getattr(module, f"run_{verb.replace('-', '_')}")
    return command


def _attach_refs(argv: Sequence[str]) -> list[str]:
    """Joins `--against` to its ref, as `--against=REF`.

    Otherwise argparse would mistake a ref that begins with `-` for an option. This way `breaking`
    gets the ref, and refuses it with a message that names it.
    """
    words = list(argv)
    while "--against" in words[:-1]:
        position = words.index("--against")
        if "--" in words[:position]:  # The rest is the user's own command.
            break
        ref = words.pop(position + 1)
        words[position] = f"--against={ref}"
    return words


def _exit_code(error: Exception) -> int:
    if isinstance(error, errors.UsageError):
        return USAGE
    if isinstance(error, errors.SchemaError | errors.DamageError):
        return FINDINGS
    return COULD_NOT_RUN


def run_as_process() -> NoReturn:
    """Runs `main` as the entry point of a process, and exits with its code."""
    # The checks make many small objects and no cycles, so garbage collection only costs time.
    # The threshold makes it rare, and `freeze` spares the collection at exit.
    gc.set_threshold(500_000)
    code = main()
    gc.freeze()
    sys.exit(code)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(errors.printable_lines(f"schemagen: warning: {message}"), file=sys.stderr)
