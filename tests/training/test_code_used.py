"""An edit or a patch of the kit is another run. An edited comment or plot is not, and neither is an upgrade."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from outcomes import as_words, train

import dparl_kit as dk
from dparl_kit.code.syntax import syntax_digest
from dparl_kit.data import augment, views
from dparl_kit.training import code_used, optimiser


def test_the_release_is_sealed():
    """After a change to code that decides results, raise `__version__` and run `make seal`."""
    assert json.loads(code_used.RELEASE.read_text()) == {"version": dk.__version__, "kit": code_used.kit_digests()}


def test_an_import_in_a_function_has_one_digest_under_every_python():
    source = "def tune():\n    import peft"
    plain, marked = (ast.parse(source).body[0] for _ in range(2))
    statement = marked.body[0]
    statement._fields, statement.is_lazy = ("names", "is_lazy"), 0  # as from Python 3.15
    assert syntax_digest(marked) == syntax_digest(plain)


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (dk.PrototypeLoss, "forward", lambda self, embeddings, labels: self.cosines(embeddings).sum()),
        (dk.DynamicPrompts, "forward", dk.StaticPrompts.forward),
        (augment, "WIDEST", 2),
        (augment, "random_boxes", mock.Mock()),
        (optimiser.Optimiser, "share_of_peak", lambda self, step: 1),
        (dk.Network, "finish", lambda self, features: features),
        (views, "scoring_view", lambda *_: None),
    ],
)
@pytest.mark.slow
def test_a_patch_from_a_cell_is_another_run_until_it_is_undone(tiny, owner, name, patch):
    config = tiny.replace(stages=1)
    run = train(config)
    with mock.patch.object(owner, name, patch):
        assert dk.find_run(config) is None
    assert dk.find_run(config).path == run.path


@pytest.mark.slow
def test_a_patch_of_another_method_is_the_same_run(tiny, monkeypatch):
    runs = {method: train(tiny, method=method, stages=1) for method in ("dparl", "coda")}
    monkeypatch.setattr(dk.CodaPrompt, "POOL", 50)
    assert dk.find_run(tiny.replace(stages=1)).path == runs["dparl"].path
    assert dk.find_run(tiny.replace(stages=1, method="coda")) is None


def test_a_run_of_a_patched_model_loads_only_with_its_patch(tiny):
    with mock.patch.object(dk.Network, "finish", lambda self, features: features.relu()):
        run = train(tiny, stages=1)
        assert dk.load(run).stage == 1
    with pytest.raises(dk.UserError, match=r"a patch of dparl_kit\.model\.network"):
        dk.load(run)


class Checkout:
    """A copy of the package, to edit and to train with."""

    def __init__(self, folder):
        self.package = Path(shutil.copytree(Path(dk.__file__).parent, folder / "dparl_kit"))

    def edit(self, file, old, new):
        text = (self.package / file).read_text()
        assert old in text
        (self.package / file).write_text(text.replace(old, new))

    def python(self, *arguments):
        environment = os.environ | {"PYTHONPATH": str(self.package.parent), "PYTHONDONTWRITEBYTECODE": "1"}
        ended = subprocess.run(
            [sys.executable, *arguments], cwd=self.package.parent, env=environment, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def train(self, config):
        return Path(json.loads(self.python("-m", "dparl_kit", "train", *as_words(config)))["path"])


EDIT_OF_THE_LOSS = ("model/losses.py", "self.config.scale * cosines", "2 * self.config.scale * cosines")


@pytest.mark.slow
def test_edits_and_upgrades_of_the_package(tiny, tmp_path):
    config, checkout = tiny.replace(stages=1, method="adapter"), Checkout(tmp_path)
    released = train(config).path

    checkout.edit("model/losses.py", "import math\n", "# A comment.\n\nimport math\n")
    checkout.edit("model/losses.py", "(images, width) to (images, classes).", "Another docstring.")
    checkout.edit("plots/theme.py", "import plotly", "GREY = 1\nimport plotly")
    assert checkout.train(config) == released

    checkout.edit(*EDIT_OF_THE_LOSS)
    edited = checkout.train(config)
    assert dk.Run(edited).metrics.loss[1] != dk.Run(released).metrics.loss[1]

    checkout.edit("__init__.py", dk.__version__, "99.0.0")
    checkout.python("-c", "from dparl_kit.training.code_used import seal; seal()")
    assert checkout.train(config) == released


@pytest.mark.slow
def test_a_run_of_the_old_code_is_not_passed_off_as_one_of_a_file_edited_meanwhile(tiny, tmp_path):
    config, checkout = tiny.replace(stages=1, method="adapter"), Checkout(tmp_path)
    file, old, new = EDIT_OF_THE_LOSS
    stale = checkout.python(
        "-c",
        f"""
import pathlib, dparl_kit as dk
dk.Network
file = pathlib.Path("dparl_kit/{file}")
file.write_text(file.read_text().replace({old!r}, {new!r}))
print(dk.train(dk.Config(**{config.settings!r})).path, end="")
""",
    )
    assert dk.Run(checkout.train(config)).metrics.loss[1] != dk.Run(stale).metrics.loss[1]
