"""The names of the files and folders in a run: Orbax's, and ours beside them."""

import re

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
COMMIT_MARKER = "commit_success.txt"
MARKER = {COMMIT_MARKER: b"Checkpoint commit was successful"}
INDEX = "manifest.ocdbt"  # Joins the parts of an item into one OCDBT database.
PART = "ocdbt.process_"  # The prefix of a part: a database of arrays that one host wrote.
AGGREGATE = "checkpoint"  # The msgpack file in which older Orbax kept small leaves.
TREE_FILES = frozenset({TREE_METADATA, INDEX, "_sharding"})
CLAIM = "_SCHEMAGEN_CLAIM"
# The prefix of each file in a checkpoint that holds metrics which were added after its commit.
ADDED_METRICS = "_SCHEMAGEN_METRICS."
THINNING = "_SCHEMAGEN_THINNING."  # The prefix of each claim of a checkpoint that is being thinned.
UNUSED = "_SCHEMAGEN_UNUSED"  # It marks a part that is being deleted from such a checkpoint.
PROBE = "_SCHEMAGEN_PROBE"  # Written and removed at once, to test that the run is writable.
# Files beside the checkpoints: what a resume has decided, and the step that a rollback is reading.
RECORD = "_SCHEMAGEN_RUN"
GOING_BACK = "_SCHEMAGEN_GOING_BACK."
STATISTICS = "_SCHEMAGEN_STATISTICS"  # A folder beside the checkpoints, with a file for each save.

# What schemagen, MaxText and Orbax's managers call the item that holds the state.
MAIN_ITEMS = ("state", "items", "default")

# Our key in `custom_metadata`. In a checkpoint's metadata it holds the manifest. In each tree's it
# only marks the tree as ours, so that a reader can tell that a manifest has been lost.
OUR_KEY = "schemagen"

STAGING_SUFFIX = ".orbax-checkpoint-tmp"
STAGING = re.compile(rf"([^.]*[0-9]){re.escape(STAGING_SUFFIX)}(-[0-9a-f]+)?")

# Why a checkpoint was set aside. An "unfinished" one was cut short, and never committed.
DAMAGED, ROLLED_BACK, UNFINISHED = "damaged", "rolled-back", "unfinished"
ASIDE = re.compile(rf"(.+)\.({DAMAGED}|{ROLLED_BACK}|{UNFINISHED})[0-9]*")

FOR_WEIGHTS = (
    "Those are published weights, and no checkpoint. Load them with `import_weights`, `base=` or "
    "`init_from=`; `schemagen map SOURCE --schema NAME` drafts the mapping for that."
)

_NUMBERED = re.compile(r"(.*[_-]|ckpt|checkpoint|step|)([0-9]{1,18})")


def step_number(name: str) -> int | None:
    """Returns the step in a name such as `3`, `000003`, `checkpoint_3` or `step-3`, or None."""
    match = _NUMBERED.fullmatch(name)
    if match is None or is_withdrawn(name):
        return None
    return int(match[2])


def saved_under(name: str) -> int | None:
    """Returns the step in a checkpoint's name, even if the checkpoint was set aside."""
    aside = ASIDE.fullmatch(name)
    return step_number(aside[1] if aside else name)


def prefix_of(name: str) -> str:
    """Returns a name without its trailing digits."""
    return name.rstrip("0123456789")


def format_of(name: str) -> str:
    """Returns the `step_name` format that produces this name: `step_{:04d}` for `step_0030`."""
    prefix = prefix_of(name)
    digits = name.removeprefix(prefix)
    is_padded = len(digits) > 1 and digits.startswith("0")
    escaped = prefix.replace("{", "{{").replace("}", "}}")
    return escaped + (f"{{:0{len(digits)}d}}" if is_padded else "{}")


def is_committed_and_set_aside(name: str) -> bool:
    """Returns whether `name` is that of a checkpoint set aside as damaged or rolled back."""
    aside = ASIDE.fullmatch(name)
    if aside is None:
        return False
    step, reason = aside.groups()
    return reason != UNFINISHED and step_number(step) is not None


def is_withdrawn(name: str) -> bool:
    """Returns whether `name` is that of a staging folder, or of a checkpoint that was set aside."""
    return STAGING_SUFFIX in name or ASIDE.fullmatch(name) is not None
