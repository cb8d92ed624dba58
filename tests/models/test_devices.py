"""Devices, random state and the process group."""

import json

import pytest
import torch
from helpers import load_digit_pairs, run_python
from training_helpers import DEVICES

import tailwise
from tailwise.models.devices import DistributedContext, fork_random_state

TWO_RANK_PROGRAM = """
import datetime, json, os, sys, time
import torch
from tailwise.models.devices import DistributedContext
from tailwise.utils.parallel import get_core_count

torch.distributed.init_process_group("gloo")
context = DistributedContext("cpu")
torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2))
if context.rank == 0:
    with context.use_all_cores():
        thread_counts = [get_core_count(), torch.get_num_threads()]
        time.sleep(1)
    print(json.dumps([*thread_counts, get_core_count(), torch.get_num_threads()]))
context.barrier()
assert context.all_gather(context.rank) == [0, 1]
"""


def test_rank_zero_uses_all_cores_and_may_exceed_the_job_timeout(tmp_path, monkeypatch):
    from tailwise.utils.parallel import get_core_count

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "program.py").write_text(TWO_RANK_PROGRAM)
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    assert json.loads(run_python(*launcher, tmp_path / "program.py")) == [get_core_count()] * 2 + [1, 1]


def test_the_estimator_does_not_join_the_callers_job(monkeypatch):
    import accelerate

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(accelerate, "Accelerator", lambda **_: pytest.fail("joined the job"))
    images, labels = load_digit_pairs(20, 10)
    features = images.reshape(30, -1)
    assert tailwise.OLMClassifier(method="mixup", alpha=2).fit(features, labels).score(features, labels) > 0.9


def test_a_rank_allocates_only_on_its_own_gpu(monkeypatch):
    import accelerate

    class FakeAccelerator:
        process_index, num_processes, device = 0, 1, torch.device("cuda:3")

        def __init__(self, **_):
            pass

    devices = []

    def allocate_zeros(*_, device):
        devices.append(device)
        return torch.empty(1)

    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(accelerate, "Accelerator", FakeAccelerator)
    monkeypatch.setattr(torch, "zeros", allocate_zeros)
    DistributedContext("cuda")
    assert devices == [torch.device("cuda:3")]


def test_inference_batches_are_sized_for_the_device():
    context = DistributedContext("cpu")
    assert context.select_batch_size((224, 224)) == 4 and context.select_batch_size((2048, 2048)) == 1
    context.device = torch.device("cuda")
    assert context.select_batch_size((224, 224)) == 64


@pytest.mark.parametrize("device", DEVICES)
def test_forked_random_state_is_seeded_and_restored(device):
    def draw_samples(*seeds):
        with fork_random_state(*seeds, device=DistributedContext(device).device):
            return torch.rand(4, device=device).tolist()

    torch.manual_seed(0)
    expected = torch.rand(4, device=device)
    torch.manual_seed(0)
    assert draw_samples(1, 2) == draw_samples(1, 2) != draw_samples(1, 3)
    assert torch.equal(torch.rand(4, device=device), expected)
