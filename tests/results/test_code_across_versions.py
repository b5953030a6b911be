"""A run with code of its own opens under another Python and a later release, until that code is edited."""

import json
import sysconfig
from pathlib import Path

import pytest
from cells import with_cells
from outcomes import train

import dparl_kit as dk
from dparl_kit.code import Code, EarlierCode, digest_of, was_stored_as
from dparl_kit.training import code_used, plan

pytestmark = pytest.mark.usefixtures("in_a_notebook")

# What each release made of one cell, under each version of Python.
RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "own_code.json").read_text())
CELL = RECORDED["cell"] + "dk.register_tuning('mine')(last_norms)"
EDITS_OF_TEXT = [("int = 1", "int = 2"), ("[1, 2]", "[1]"), ('"norm"', '"ls"'), ("}1", "}2"), ("[0.5]", "[0.5, 1]")]
EDITS_WITHOUT_TEXT = [("ones", "zeros"), ("x * 2", "x * 3")]
OTHER_MEMBER = ("Part.NORM\n", "Part.MLP\n")


def run_cell(cell):
    return with_cells("import dparl_kit as dk", cell).user_ns


@pytest.fixture
def mine(tiny):
    run_cell(CELL)
    return tiny.replace(tuning="mine", stages=1)


def stored_by(run, release, python, **code):
    record = run.record
    record["versions"] |= {"dparl_kit": release, "python": python}
    record["code"]["own"]["tuning"] |= code
    (run.path / "run.json").write_text(json.dumps(record))
    return run.path


def assert_opens_until_edited(path, edits):
    assert dk.load(path).stage == 1
    for old, new in edits:
        run_cell(CELL.replace(old, new))
        with pytest.raises(dk.UserError, match="tuning='mine' has changed since"):
            dk.load(path)


def test_every_python_gives_the_same_digest():
    assert {digest_of(run_cell(CELL)["last_norms"])} == set(RECORDED["0.6.0"].values())


@pytest.mark.slow
def test_another_python_finds_the_run_and_notices_every_edit(mine):
    path = stored_by(train(mine), dk.__version__, "3.11.7", digest=RECORDED["0.6.0"]["3.11"])
    assert dk.find_run(mine).path == path
    assert_opens_until_edited(path, [*EDITS_OF_TEXT, *EDITS_WITHOUT_TEXT, OTHER_MEMBER])


@pytest.mark.slow
def test_an_earlier_release_under_another_python_goes_by_the_text(mine):
    then = RECORDED["0.5.0"]["3.11"]
    assert_opens_until_edited(stored_by(train(mine), "0.5.0", **then), EDITS_OF_TEXT)


@pytest.mark.slow
def test_an_earlier_release_under_this_python_goes_by_the_digest(mine):
    then = RECORDED["0.5.0"].get(sysconfig.get_python_version()) or pytest.skip("it was not recorded for this Python")
    another_patch = {"python": f"{sysconfig.get_python_version()}.99"}
    path = stored_by(train(mine), "0.5.0", **then | another_patch)
    assert_opens_until_edited(path, [*EDITS_OF_TEXT, *EDITS_WITHOUT_TEXT])


@pytest.mark.parametrize("function", ["def halve(x): return x / 2", "halve = lambda x: x / 2"])
def test_going_by_the_text_notices_a_function_under_another_name(function):
    cell = f"import enum\nPart = enum.Enum('Part', 'A')\n{function}\nby = dict(mlp=halve)\ndef root(): return Part, by"
    root = run_cell(cell)["root"]
    stored = {"digest": "that of another Python", "text": EarlierCode(root).text}
    assert was_stored_as(root, stored, same_python=False)
    assert not was_stored_as(run_cell(cell.replace("mlp", "norm"))["root"], stored, same_python=False)


@pytest.mark.slow
def test_another_python_excuses_no_edit_of_code_that_it_does_not_change(tiny):
    cell = """
import torch
THAWS = torch.ones(1)

@dk.register_tuning("mine")
def thaw(model, config):
    model.norm.requires_grad_(bool(THAWS))
"""
    run_cell(cell)
    path = stored_by(train(tiny, tuning="mine", stages=1), "0.5.0", "3.11.7")
    assert dk.load(path).stage == 1
    run_cell(cell.replace("ones", "zeros"))
    with pytest.raises(dk.UserError, match="has changed since"):
        dk.load(path)


@pytest.mark.slow
def test_a_run_of_an_earlier_release_is_found_and_not_trained_again(mine, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(code_used, "Code", EarlierCode)
        earlier.setattr(plan, "__version__", "0.5.0")
        path = train(mine).path
    assert train(mine).path == path
    run_cell(CELL.replace("ones", "zeros"))
    assert dk.find_run(mine) is None


@pytest.mark.slow
def test_code_without_source_asks_for_the_python_that_trained_it(tiny):
    run_cell("exec('def thaw(model, config): model.norm.requires_grad_(True)')\ndk.register_tuning('mine')(thaw)")
    path = stored_by(train(tiny, tuning="mine", stages=1), dk.__version__, "3.11.7", digest="other bytecode")
    with pytest.raises(dk.UserError, match=r"has no source.*Open it with Python 3\.11\.7"):
        dk.load(path)


def test_using_a_flag_is_no_edit():
    names = run_cell("import enum\nFlags = enum.Flag('Flags', 'A B')\ndef both(): return ~(Flags.A | Flags.B)")
    before = digest_of(names["both"])
    names["both"]()
    assert digest_of(names["both"]) == before


@pytest.mark.parametrize(
    ("cell", "old", "new"),
    [
        ("a, b = [1], [2]\nchosen = a\ndef root(): return a, b, chosen", "chosen = a", "chosen = b"),
        ("f, g = lambda: 1, lambda: 2\ndef root(): return g()", "2", "3"),
        ("f = lambda x: lambda y: x + y\ng = f(1)\ndef root(): return g(1)", "+", "-"),
        (
            "import dataclasses, numpy as np\n@dataclasses.dataclass(slots=True)\nclass Held:\n    values: object\n"
            "held = Held(np.zeros(9999))\nheld.values[500] = 1\ndef root(): return held",
            "= 1",
            "= 2",
        ),
    ],
    ids=["a second name", "lambdas on one line", "a lambda in a lambda", "an array in slots"],
)
def test_these_edits_change_a_digest_that_needs_no_bytecode(cell, old, new):
    code = Code(run_cell(cell)["root"])
    assert not code.depends_on_python
    assert digest_of(run_cell(cell)["root"]) == code.digest
    assert digest_of(run_cell(cell.replace(old, new))["root"]) != code.digest
