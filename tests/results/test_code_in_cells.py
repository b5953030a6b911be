"""Code in a notebook's cells is part of a run's fingerprint."""

import numpy as np
import pytest
from cells import with_cells
from outcomes import assert_same_result, interrupt, learned, train
from processes import Process

import dparl_kit as dk

CELLS = {
    "imports": "import functools\nimport torch\nfrom torch import nn\nimport dparl_kit as dk",
    "constants": "GAIN = 0.1\nSHIFTS = {'by': torch.zeros(1)}\nlimit = functools.partial(torch.clamp, max=5)",
    "helpers": """
def soften(x):
    return x / 2

def squash(x):
    return torch.tanh(soften(x))

class Bender:
    def bend(self, x):
        return x + 0

bend = Bender().bend
""",
    "source": """
@dk.register_prompts("mine")
class Mine(dk.PromptSource):
    LENGTH = 4

    def __init__(self, config, width, query_widths):
        super().__init__(config, width, query_widths)
        self.layers = nn.Sequential(nn.Dropout(0.2), nn.Linear(self.query_width, 2 * self.LENGTH * width))
        self.offsets = nn.ParameterList()

    def start_stage(self, stage):
        self.offsets.requires_grad_(False).append(nn.Parameter(torch.randn(self.width)))

    def forward(self, query):
        # two blocks
        prefixes = self.layers(query).view(len(query), 2, self.LENGTH, self.width) + sum(self.offsets)
        return GAIN * limit(bend(squash(prefixes))) + SHIFTS["by"]
""",
}


def open_notebook():
    return with_cells(*CELLS.values())


@pytest.fixture
def notebook(in_a_notebook):
    return open_notebook()


@pytest.fixture
def mine(tiny):
    return tiny.replace(prompts="mine", tuning="frozen")


def edit(notebook, cell, old, new):
    assert old in CELLS[cell]
    notebook.run_cell(CELLS[cell].replace(old, new)).raise_error()


def test_it_trains_resumes_and_is_compared_like_a_built_in_one(notebook, mine, tmp_path):
    interrupt(mine, 3)
    table = dk.sweep(mine, progress=False, prompts=["mine", "static"])
    assert table.name.tolist() == ["mine", "static"]
    run = dk.Run(table.path[0])
    assert_same_result(run, train(mine, out=tmp_path / "unbroken"))
    assert not learned(run, 1)["prompts.layers.1.weight"].equal(learned(run, 2)["prompts.layers.1.weight"])
    assert run.summary["parameters"] == 65 * 512 + 3 * 64


def after_a_restart(config, images, run_the_cells):
    if run_the_cells:
        open_notebook()
    return dk.load(dk.runs(config.out).path[0]).embed(images), dk.find_run(config)


@pytest.mark.slow
def test_a_new_process_finds_and_loads_the_run_once_the_cells_have_run(notebook, mine):
    run = train(mine)
    images = run.split.test.path.tolist()
    expected = dk.load(run).embed(images)
    embeddings, found = Process(after_a_restart, mine, images, True).result()
    assert found.path == run.path
    assert np.array_equal(embeddings, expected)
    with pytest.raises(ChildProcessError, match="must be registered first"):
        Process(after_a_restart, mine, images, False).result()


@pytest.mark.parametrize(
    ("cell", "old", "new"),
    [
        ("source", "+ sum", "- sum"),
        ("source", "Dropout(0.2)", "Dropout(0.3)"),
        ("source", "LENGTH = 4", "LENGTH = 6"),
        ("helpers", "torch.tanh", "torch.sin"),
        ("helpers", "x / 2", "x / 3"),
        ("helpers", "x + 0", "x + 1"),
        ("constants", "GAIN = 0.1", "GAIN = 0.2"),
        ("constants", "zeros", "ones"),
        ("constants", "max=5", "max=0"),
    ],
)
@pytest.mark.slow
def test_an_edit_never_returns_a_stale_run(notebook, mine, cell, old, new):
    config = mine.replace(stages=1, shots=1)
    run = train(config)
    edit(notebook, cell, old, new)
    assert dk.find_run(config) is None
    with pytest.raises(dk.UserError, match="'mine' has changed since"):
        dk.load(run)
    edit(notebook, cell, old, old)
    assert dk.find_run(config).path == run.path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# two blocks", "# for the first two blocks\n"),
        ("LENGTH = 4", '"""A docstring."""\n\n    LENGTH = (4)'),
        ("(self, stage):", '(self, stage: int) -> None:\n        """Add an offset."""'),
    ],
)
def test_an_edited_comment_is_the_same_run(notebook, mine, old, new):
    run = train(mine, stages=1)
    edit(notebook, "source", old, new)
    assert train(mine, stages=1).path == run.path
    assert dk.load(run).stage == 1


@pytest.mark.parametrize(
    ("start", "line"),
    [
        ("LOG = []", "LOG.append(query.norm().item())"),
        ("LOG = {'norms': []}", "LOG['norms'].append(query.norm())"),
        ("LOG = {}", "LOG[len(LOG)] = 1"),
        ("CALLS = 0", "global CALLS; CALLS += 1"),
    ],
)
def test_a_source_that_keeps_a_log_is_found_and_loads(notebook, mine, start, line):
    notebook.run_cell(start).raise_error()
    edit(notebook, "source", "# two blocks", line)
    run = train(mine, stages=1)
    assert dk.load(run).stage == 1
    assert dk.find_run(mine.replace(stages=1)).path == run.path


OTHER_KINDS = {
    "loss": """
@dk.register_loss("mine")
class MyLoss(dk.ArcFace):
    def forward(self, embeddings, labels):
        return super().forward(embeddings, labels) + 0.5 * embeddings.square().mean(dim=1)
""",
    "tuning": """
@dk.register_tuning("mine")
def norms(model, config):
    model.blocks[: int(0.5 * 6)].requires_grad_(True)
""",
    "retention": """
@dk.register_retention("mine")
class MyRetention(dk.Retention):
    def penalty(self, network, pixels, embeddings, labels):
        return 0.5 * embeddings.square().mean()
""",
    "augment": """
from torchvision.transforms import v2
jitter = v2.ColorJitter(0.5)

@dk.register_augment("mine")
def jittered(batch):
    return jitter(dk.crop_and_flip(batch))
""",
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
@pytest.mark.slow
def test_an_edit_of_any_kind_of_cell_is_another_run(notebook, tiny, kind):
    config = tiny.replace(**{kind: "mine"}, stages=1)
    notebook.run_cell(OTHER_KINDS[kind]).raise_error()
    run = train(config)
    notebook.run_cell(OTHER_KINDS[kind] + "# a comment").raise_error()
    assert train(config).path == run.path

    notebook.run_cell(OTHER_KINDS[kind].replace("0.5", "0.9")).raise_error()
    assert train(config).metrics.loss[1] != run.metrics.loss[1]
    if kind == "tuning":
        with pytest.raises(dk.UserError, match="tuning='mine' has changed since"):
            dk.load(run)
    else:  # no embedding depends on that code
        assert dk.load(run).stage == 1


def test_prefixes_of_a_wrong_shape_are_explained(notebook, mine):
    edit(notebook, "source", "LENGTH = 4", "LENGTH = 3")
    with pytest.raises(dk.UserError, match=r"an even length, 64\); this one gave 2 blocks of shape \(8, 3, 64\)"):
        train(mine)
