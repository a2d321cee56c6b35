"""The files here without `test_` in their names hold tests that run on every rank, under torchrun."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


@pytest.fixture(scope="session")
def ranks():
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL refuses two ranks on one GPU.
    backend = "cpu:gloo,cuda:nccl" if gpus >= int(os.environ["WORLD_SIZE"]) else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=2))
    yield dist.get_world_size()
    dist.destroy_process_group()


@pytest.fixture
def mesh(ranks, device):
    return init_device_mesh(device.type, (ranks,))


@pytest.fixture
def fast_mesh(ranks, monkeypatch):
    """On the GPU if there is one, and otherwise on the PyTorch path: whole models are slow to interpret."""
    monkeypatch.setattr("liger.core.dispatch._INTERPRET", False)
    return init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (ranks,))
