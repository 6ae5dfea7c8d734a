"""Fault handling with real processes under each launcher: signals, and killed, frozen or missing ranks."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from helpers import (
    BIN,
    PRETRAIN,
    ROOT,
    build_deepspeed_command,
    count_logged_steps,
    list_saved_steps,
    read_metric,
    run_command,
    run_ledom,
    run_rank_jobs,
    wait_until,
)
from ledom.config.loader import dump_config
from ledom.distributed.health_check import DeviceCheckResult, check_device_results
from ledom.distributed.store import RankStore
from ledom.errors import DeviceError, WorkerError
from ledom.launcher.local import find_free_port
from ledom.run.config import load_config

LEDOM_TRAIN = sys.executable, "-m", "ledom", "train", "--ranks=2"
HOSTNAME = os.uname().nodename


@contextmanager
def start_job(*command):
    """Yield the process of `command`, in a new process group that is killed on exit."""
    job = psutil.Popen([*map(str, command)], stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        yield job
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def wait_for_ranks(job, run_directory, min_step_count):
    """Wait until `job` has logged `min_step_count` steps, and return its rank processes in rank order."""
    wait_until(lambda: count_logged_steps(run_directory) >= min_step_count or job.poll() is not None)
    assert job.poll() is None, job.stderr.read()
    processes = [child for child in job.children(recursive=True) if "RANK" in child.environ()]
    return sorted(processes, key=lambda process: process.environ()["RANK"])


def have_exited(processes):
    return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


@pytest.mark.slow
def test_run_resumed_after_signals_and_sigkill_matches_uninterrupted_run(trained, tmp_path):
    arguments = trained["reverse"] / "config.yaml", f"run_dir={tmp_path}"
    for launcher, send_signal, expected_status in [
        (LEDOM_TRAIN, lambda job: os.killpg(job.pid, signal.SIGTERM), 75),
        (LEDOM_TRAIN, lambda job: job.send_signal(signal.SIGUSR1), 75),
        (build_deepspeed_command(), lambda job: job.send_signal(signal.SIGUSR1), -signal.SIGUSR1),
    ]:
        with start_job(*launcher, *arguments) as job:
            processes = wait_for_ranks(job, tmp_path, count_logged_steps(tmp_path) + 3)
            send_signal(job)
            stderr = job.communicate(timeout=60)[1]
            wait_until(lambda processes=processes: have_exited(processes), 10)
        assert job.returncode == expected_status
        assert "Traceback" not in stderr
        assert f"Stopped after step {count_logged_steps(tmp_path)};" in stderr
        assert list_saved_steps(tmp_path)[-1] == count_logged_steps(tmp_path)

    with start_job(*LEDOM_TRAIN, *arguments) as job:
        processes = wait_for_ranks(job, tmp_path, count_logged_steps(tmp_path) + 3)
        processes[1].kill()
        stderr = job.communicate(timeout=60)[1]
    assert job.returncode == 137
    assert "rank 1 was killed by SIGKILL" in stderr
    assert "Traceback" not in stderr
    assert have_exited(processes)

    stderr = run_command(*LEDOM_TRAIN, *arguments).stderr
    assert "Resuming from" in stderr
    assert "attention: sdpa" in stderr
    assert "this run repeats the source a" in stderr
    assert "Checked 2 rank(s) on 1 node(s)" in stderr
    assert "step 150/150: loss" in stderr
    assert "\x1b" not in stderr
    assert "leaked" not in stderr
    assert read_metric(tmp_path) == read_metric(trained["reverse"])
    assert "has finished" in run_ledom("train", *arguments).stderr


@pytest.mark.slow
def test_sigint_saves_checkpoint_when_stderr_pipe_is_closed(config_file, tmp_path):
    with start_job(*LEDOM_TRAIN, config_file, f"run_dir={tmp_path}", "train.steps=100000") as job:
        wait_for_ranks(job, tmp_path, 2)
        job.stderr.close()
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 75
        assert list_saved_steps(tmp_path) == [count_logged_steps(tmp_path)]


@pytest.mark.slow
@pytest.mark.parametrize("frozen_rank", [0, 1])
def test_heartbeat_timeout_names_frozen_rank_and_aborts_job(frozen_rank, config_file, tmp_path):
    overrides = f"run_dir={tmp_path}", "train.steps=100000", "faults.silence_seconds=3"
    with start_job(*LEDOM_TRAIN, config_file, *overrides) as job:
        processes = wait_for_ranks(job, tmp_path, 2)
        processes[frozen_rank].suspend()
        stderr = job.communicate(timeout=20)[1]
        assert job.returncode == 1
        assert have_exited(processes)
    assert f"heartbeat timeout: no heartbeat from rank {frozen_rank} on {HOSTNAME} for 3 s" in stderr


@pytest.mark.slow
def test_progress_timeout_names_blocked_rank(config_file, tmp_path, capfd):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(dump_config(load_config(config_file, ["faults.stall_minutes=0.1"])))
    with pytest.raises(AssertionError):
        run_rank_jobs(2, config_path, tmp_path, {"run": ("train_with_blocked_last_rank", [])})
    assert f"from rank 1 on {HOSTNAME}; last activity: waiting for the data of step 1" in capfd.readouterr().err


@pytest.mark.slow
def test_startup_timeout_names_missing_node(config_file, tmp_path):
    environment = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LEDOM_HOSTS": "first second"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    overrides = f"run_dir={tmp_path}", "faults.silence_seconds=2"
    result = run_command(sys.executable, PRETRAIN, config_file, *overrides, env=environment, check=False)
    assert result.returncode == 1
    assert "no first heartbeat from rank 1 on second" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "expected_message"), [(0, "cannot listen on port"), (1, "cannot reach rank 0 at")])
def test_unavailable_store_raises_worker_error(rank, expected_message, monkeypatch):
    with socket.socket() as reserved_socket:  # it occupies the port, and refuses connections
        reserved_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(reserved_socket.getsockname()[1]))
        with pytest.raises(WorkerError, match=expected_message):
            RankStore("test", rank, world_size=2, timeout_seconds=0.5)


def test_health_check_warns_of_slow_device(monkeypatch):
    monkeypatch.setattr("ledom.distributed.health_check.log.warning", (warnings := []).append)
    results = [DeviceCheckResult("a", 100, ""), DeviceCheckResult("a", 95, ""), DeviceCheckResult("b", 57, "")]
    assert check_device_results(results, min_relative_speed=0.8) == 95
    assert warnings == ["rank 2 on b is slow, at 60% of the median speed"]


def test_health_check_raises_device_error_for_faulty_device():
    results = [DeviceCheckResult("a", 100, ""), DeviceCheckResult("b", 100, "matmul check failed")]
    with pytest.raises(DeviceError, match="rank 1 on b is faulty: matmul check failed"):
        check_device_results(results, min_relative_speed=0.8)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun"])
def test_two_launcher_nodes_train_over_loopback(launcher, trained, tmp_path):
    (hostfile := tmp_path / "hosts").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    options = [f"--hostfile={hostfile}", "--no_ssh"] if launcher == "deepspeed" else ["--nnodes=2"]
    options += ["--master_addr=127.0.0.1", f"--master_port={find_free_port()}"]
    overrides = f"run_dir={tmp_path / 'run'}", f"branch_from={trained['reverse'] / 'checkpoints/step-00000120'}"
    program = PRETRAIN, trained["reverse"] / "config.yaml", *overrides
    with start_job(BIN / launcher, *options, "--node_rank=1", *program) as second_node:
        run_command(BIN / launcher, *options, "--node_rank=0", *program)
        assert second_node.wait(30) == 0
    assert read_metric(tmp_path / "run") == pytest.approx(read_metric(trained["reverse"])[120:], rel=1e-4)


@pytest.mark.slow
def test_chaos_tool_passes_with_two_kills(config_file):
    stdout = run_command(sys.executable, ROOT / "tools/chaos.py", config_file, "train.steps=30", "--kills=2").stdout
    assert re.search(r"^2 kills.*passed$", stdout, re.DOTALL)
