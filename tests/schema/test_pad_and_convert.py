"""What `lint` can tell of Pad and Convert, without running their functions."""

import pytest

from schemagen import Convert, Pad, SchemaError
from tests.schema.test_mappings import locked
from tests.support.published import ENTRIES

GOOD = 'Convert("model/embed", "maths:there", "maths:back")'
MATHS = "raise SystemExit('lint ran it')\ndef there(w): ...\ndef back(w): ...\n"


@pytest.mark.parametrize(
    ("entries", "rule", "says"),
    [
        ('Pad("model/embed", 11)', "mapping-does-not-fit", "shorter than 11"),
        ('Pad("model/embed", 4, axis=2)', "mapping-does-not-fit", "no such axis"),
        ('Pad("model/embed", 4), Pad("model/embed", 5, -2)', "mapping-does-not-fit", "both pad"),
        ('Pad("model/query", 3, axis=-1)', "mapping-does-not-fit", "not a multiple of 2"),
        ('Pad("model/typo", 4)', "mapping-does-not-fit", "matches no leaf"),
        (f"{GOOD}, {GOOD}", "mapping-does-not-fit", "both convert model/embed"),
        (GOOD.replace(":back", ":bakc"), "unknown-function", "maths does not define bakc"),
        (GOOD.replace("maths:back", "nowhere:back"), "unknown-function", "no module 'nowhere'"),
    ],
)
def test_findings(project, entries, rule, says):
    project.write("maths.py", MATHS)
    locked(project, ENTRIES + entries)
    (finding,) = project.findings("lint")
    assert finding["rule"] == rule
    assert says in finding["message"]


def test_correct_use_is_clean_and_the_lock_names_no_function(project):
    project.write("maths.py", MATHS)
    locked(project, f'{ENTRIES} Pad("model/embed", 7), {GOOD}')
    assert project.findings("lint") == []
    (lock,) = project.root.rglob("*.lock*")
    assert "maths" not in lock.read_text()


@pytest.mark.parametrize(
    ("kind", "arguments", "says"),
    [
        (Pad, ("w", 0), "size is a whole number"),
        (Pad, ("w", 2.0), "size is a whole number"),
        (Pad, ("w", 2, "rows"), "axis is a whole number"),
        (Convert, ("w", abs, "a:b"), 'to_leaf must read "module:function"'),
        (Convert, ("w", "a:b", "a.b"), 'to_tensor must read "module:function"'),
    ],
)
def test_invalid_arguments(kind, arguments, says):
    with pytest.raises(SchemaError, match=says):
        kind(*arguments)
