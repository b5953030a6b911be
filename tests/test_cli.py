"""The command line is a thin shell over the Python calls."""

import io
import json
import subprocess
import sys

import pandas as pd
import pytest
from conftest import write_classes
from outcomes import as_words

import dparl_kit as dk
from dparl_kit.cli import main
from dparl_kit.training import code_used, loop


@pytest.mark.slow
def test_train_prints_one_json_line_and_its_progress_apart(tiny, capsys):
    assert main(["train", "preset=demo", *as_words(tiny)]) == 0
    printed, progress = capsys.readouterr()
    run = dk.find_run(tiny)
    assert printed.count("\n") == 1
    assert json.loads(printed) == run.summary | {"path": str(run.path)}
    assert "Stage 3/3: Recall@1" in progress


@pytest.mark.slow
def test_learn_takes_the_run_that_train_printed(tiny, tmp_path, capsys):
    main(["train", *as_words(tiny.replace(stages=1))])
    first = json.loads(capsys.readouterr().out)
    assert first["forgetting"] is None
    assert main(["learn", first["path"], str(write_classes(tmp_path / "new", [20, 21])), "epochs=2"]) == 0
    printed, progress = capsys.readouterr()
    later = dk.Run(json.loads(printed)["path"])
    assert (later.stages, later.config.epochs) == (2, 2)
    assert later.summary["verdict"] in progress


@pytest.mark.slow
def test_sweep_prints_a_row_for_each_combination(tiny, capsys):
    fixed = [word for word in as_words(tiny.replace(stages=1)) if not word.startswith(("rank=", "seed=", "ks="))]
    assert main(["sweep", *fixed, "rank=4,8", "seed=0", "seed=1", "ks=1,3"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert sorted((row["rank"], row["seed"]) for row in rows) == [(4, 0), (4, 1), (8, 0), (8, 1)]
    for row in rows:
        run = dk.find_run(tiny.replace(stages=1, rank=row["rank"], seed=row["seed"], ks=(1, 3)))
        assert (row["path"], row["last_map_at_r"], row["error"]) == (str(run.path), run.summary["last_map_at_r"], None)


@pytest.mark.slow
def test_sweep_keeps_commas_in_paths_and_fails_if_a_run_does(tiny, tmp_path, capsys):
    folder = write_classes(tmp_path / "Photos, 2024", range(4), images=2)
    damaged = write_classes(tmp_path / "damaged", range(4), images=2)
    (damaged / "class000" / "0.png").write_bytes(b"text")
    config = tiny.replace(data=folder, stages=1, out=tmp_path / "runs, new")
    assert main(["sweep", *as_words(config), f"data={damaged}", "format=csv"]) == 1
    table = pd.read_csv(io.StringIO(capsys.readouterr().out)).set_index("data")
    assert table.path[str(folder)] == str(dk.find_run(config).path)
    assert "cannot be read" in table.error[str(damaged)] and len(table) == 2


@pytest.mark.slow
def test_compare_carries_on_after_a_stop_and_table_gives_the_same_figures(tiny, capsys, monkeypatch):
    config = tiny.replace(stages=2)
    words = ["compare", *as_words(config), "methods=lora,dparl", "seeds=0", "format=csv"]
    trained, train_stage = [], loop.train_stage

    def stop_once(network, stage, *rest):
        trained.append((network.config.name, stage.number))
        if len(trained) == 3:
            raise KeyboardInterrupt
        train_stage(network, stage, *rest)

    unpatched = code_used.kit_digests()
    monkeypatch.setattr(code_used, "kit_digests", lambda: unpatched)  # or the patch would make other runs
    monkeypatch.setattr(loop, "train_stage", stop_once)
    assert [main(words), main(words)] == [130, 0]
    assert trained == [("joint", 1), ("lora", 1), ("lora", 2), ("lora", 2), ("dparl", 1), ("dparl", 2)]
    compared = pd.read_csv(io.StringIO(capsys.readouterr().out)).set_index("variant")
    assert list(compared.index) == ["Pretrained backbone", "Whitened backbone", "Joint training", "LoRA", "DPaRL"]
    score = dk.find_run(config.replace(method="lora")).summary["mean_recall_at_1"]
    assert compared.mean_recall_at_1["LoRA"] == pytest.approx(score, abs=1e-3)

    assert main(["table", config.out, "against=DPaRL", "format=csv"]) == 0
    listed = pd.read_csv(io.StringIO(capsys.readouterr().out)).set_index("variant")
    columns = ["mean_recall_at_1", "difference", "low", "high"]
    assert listed.loc["LoRA", columns].tolist() == compared.loc["LoRA", columns].tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train rnk=4", "Did you mean 'rank'"),
        ("train rank=many", "rank must be a whole number"),
        ("train preset=papr", "Did you mean 'paper'"),
        ("train data=nowhere", "nowhere does not exist"),
        ("train photos/", "Usage: dparl train"),
        ("sweep rank=4,many", "rank must be a whole number"),
        ("compare methods=dprl", "Did you mean 'dparl'"),
        ("table nowhere", "nowhere holds no finished run"),
        ("learn", "Usage: dparl learn RUN FOLDER"),
        ("learn nowhere new/", "nowhere is not a run's folder"),
        ("cache wipe", "Valid: size, prune, clear"),
    ],
)
def test_a_mistake_ends_with_one_message_and_a_failing_status(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 2
    printed, error = capsys.readouterr()
    assert (printed, error.count("\n")) == ("", 1)
    assert message in error


def test_ctrl_c_says_how_to_carry_on(tiny, capsys, monkeypatch):
    def press(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(dk, "train", press)
    assert main(["train", *as_words(tiny)]) == 130
    assert "the same command carries on" in capsys.readouterr().err


def test_the_cache_can_be_measured_and_cleared(tiny, capsys, own_cache):
    dk.train(tiny.replace(method="zero_shot"), progress=False)
    assert (main(["cache"]), main(["cache", "clear"])) == (0, 0)
    before, after = capsys.readouterr().out.splitlines()
    assert float(before.split()[0]) > 0 and after.startswith(f"0.0 MiB of images in {own_cache}; the limit is")


@pytest.mark.parametrize("arguments", [["-c", "import dparl_kit; dparl_kit.Config()"], ["-m", "dparl_kit", "--help"]])
def test_importing_and_asking_for_help_load_no_heavy_library(arguments):
    log = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in log.stderr.splitlines()}
    assert "dparl_kit.parsing" in imported
    assert not imported & {"torch", "faiss", "numpy", "pandas", "PIL"}


@pytest.mark.parametrize("name", dk.__all__)
def test_every_public_name_exists(name):
    assert getattr(dk, name) is not None
