"""A property test over whole set-ups: whatever a user does with a model, `apply` changes no result.

A seed draws a set-up (`support/setups.py`) and a sequence of actions (`support/actions.py`), which our model
and its stock twins all go through (`support/twins.py`). A failure's captured output lists both, and its id
repeats it: `pytest --long "tests/models/test_setups.py::test_on_the_pytorch_path[17]"`.

CI runs 20 seeds. `--long` runs 300 on the PyTorch path, or `LIGER_SEEDS`. A GPU runs 120 on Triton, and in a
third of those the layers have to be replayed as CUDA graphs.
"""

import os
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import liger
from liger.core import bound, graphs
from support import actions, setups
from support.actions import GRAPHS, HEAD, PLANS, UNPAD
from support.twins import Twins

# After a hook or a patch. Any other warning of ours fails the test.
pytestmark = pytest.mark.filterwarnings("ignore:liger cannot fuse the loss", "ignore:liger leaves")

GPU = torch.cuda.is_available()


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run_seed(seed, device, rounds):
        setup = setups.draw(seed)
        print(f"seed {seed}: {setup}")
        monkeypatch.setattr(bound, "RECORD_AT_CALL", setup.recorded_at_call)
        monkeypatch.setattr(
            "liger.blocks.recompute._MIN_BYTES", 0
        )  # so that small q and k are recomputed too
        twins = Twins(setup, device, random.Random(seed), tmp_path)
        # cuDNN's attention would build a plan for each new shape, which takes longer than all the rest.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with twins.patches, sdpa_kernel(backends):
            play(twins, seed, rounds)

    return run_seed


def perform(action, twins):
    print(action.__name__)
    applies = action(twins) is not False
    print(end="" if applies else "    does not apply\n")
    return applies


def play(twins, seed, rounds):
    """After a first step, each round is one or two changes, a pass and the optimizer's step."""
    replays, inputs = graphs.outcomes["replayed"], twins.batch()
    actions.step(twins, inputs)
    assert_our_code_ran(twins)
    if twins.device.type == "cuda" and twins.setup.suits_graphs:
        actions.step(twins, inputs)  # a call is captured when it comes for the second time
        assert graphs.outcomes["replayed"] > replays, str(liger.report(twins.ours))
    for number in range(seed * rounds, (seed + 1) * rounds):
        actions.optimizer_step(twins)
        if not twins.is_applied:
            perform(actions.apply_again, twins)
        perform(setups.dealt("change", actions.CHANGES, number), twins)
        while not perform(twins.rng.choice(actions.CHANGES), twins):
            pass
        chosen = setups.dealt("pass", actions.PASSES, number)
        if not perform(chosen, twins):
            perform(actions.step, twins)
        if chosen in (actions.step, actions.accumulate) and twins.is_applied:
            assert_our_code_ran(twins)
    assert list(twins.ours.state_dict()) == list(twins.stock.state_dict())


def assert_our_code_ran(twins):
    """In the last step. A fallback to the stock code would pass every comparison."""
    setup, report = twins.setup, liger.report(twins.ours)
    expected = {PLANS, HEAD}
    if setup.unpad and setup.padding in ("left", "right"):
        expected.add(UNPAD)
    if setup.adapter == "saved norms":  # PEFT's wrappers hide the norms from a plan
        expected = {HEAD}
    ran = {entry.op for entry in report.swapped}
    if twins.device.type == "cuda" and setup.suits_graphs:
        expected.add(GRAPHS)
        ran.update(entry.op for entry in report.left if "larger than most" in entry.reason)
    missing = expected.difference(ran, *twins.excused.values())
    assert not missing, str(report)


def seeds(quick, every):
    return [pytest.param(seed, marks=() if seed in quick else pytest.mark.long) for seed in every]


@pytest.mark.parametrize(
    "seed", seeds(range(18), range(18 if GPU else int(os.environ.get("LIGER_SEEDS", 300))))
)
def test_on_the_pytorch_path(seed, reference_device, run):
    run(seed, reference_device, rounds=3)


@pytest.mark.every_case
@pytest.mark.parametrize("seed", seeds((3, 11), range(120 if GPU else 12)))
def test_on_triton(seed, triton_device, launches, run):
    run(seed, triton_device, rounds=4 if GPU else 1)
    assert launches
