"""Two CPU processes on the loopback interface give the run that one gives."""

import json
import os
import signal
import socket
import subprocess
import sys

import own_choices
import pytest
import torch
from conftest import TINY
from outcomes import as_words, assert_same_result, assert_same_within_rounding, train
from processes import PATIENCE, Process

import dparl_kit as dk

pytestmark = pytest.mark.slow

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def start_two(function, *arguments):
    """With the environment that torchrun gives its workers."""
    group = LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    return [Process(function, *arguments, **group, RANK=rank, LOCAL_RANK=rank) for rank in "01"]


def train_by_two(config):
    first, second = (process.result() for process in start_two(train, config))
    assert first.path == second.path
    return first


def test_torchrun_gives_the_same_run_and_one_process_reports_it(tiny, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", "-m", "dparl_kit", "train", *as_words(tiny)]
    ended = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 0, ended.stderr
    assert "2 processes" in ended.stderr
    assert ended.stderr.count("Stage 3/3") == 1
    assert_same_within_rounding(dk.Run(json.loads(ended.stdout)["path"]), train(tiny, out=tmp_path / "alone"))


@pytest.mark.parametrize(
    "settings",
    [
        {"retention": "replay", "batch_size": 7},
        # It embeds 8 images at a time, so both processes have some.
        dk.PRESETS["recommended"] | {"backbone": TINY["backbone"], "epochs": 2, "accumulate": 8},
        {"method": "dualprompt", "batch_size": 11},  # a last batch of one image
        {"retention": "distill", "protocol": "closed"},
    ],
    ids=["replay", "recommended", "a batch smaller than the group", "a teacher in the closed world"],
)
def test_two_processes_equal_one(tiny, tmp_path, settings):
    config = tiny.replace(**settings)
    assert_same_within_rounding(train_by_two(config), train(config, out=tmp_path / "alone"))


def train_until_killed(config, victim):
    def die(module, _):
        if isinstance(module, dk.Network) and module.stage == 3 and os.environ["RANK"] == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_pre_hook(die)
    return train(config)


def train_with_own_choices(config):
    own_choices.register_all()
    return train(config)


@pytest.mark.parametrize("system", ["own loss", "own augmentation", "own retention"])
def test_a_users_choices_give_the_same_run_on_two_processes(tiny, tmp_path, system, registered):
    config = tiny.replace(**own_choices.SYSTEMS[system])
    first, _ = (process.result() for process in start_two(train_with_own_choices, config))
    assert_same_within_rounding(first, train(config, out=tmp_path / "alone"))


@pytest.mark.parametrize("victim", [0, 1])
def test_they_resume_after_one_is_killed(tiny, tmp_path, victim):
    config = tiny.replace(retention="replay")
    processes = start_two(train_until_killed, config, str(victim))
    assert processes[victim].result() == -signal.SIGKILL
    with pytest.raises(ChildProcessError):
        processes[1 - victim].result()
    assert dk.find_run(config).finished_stages == 2
    assert_same_result(train_by_two(config), train_by_two(config.replace(out=tmp_path / "unbroken")))
