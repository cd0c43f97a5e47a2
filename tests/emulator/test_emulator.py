"""The emulator runs a right kernel, and exposes each fault that it claims to."""

import pytest
import torch

import emulator

NONE, NO_WAIT, NO_BARRIER, MISALIGNED, OVERRUN, LOST_LANE, LOST_WARP = range(7)
VALUES = (torch.arange(512) // 5).bfloat16()


@pytest.fixture(scope="module")
def swap_sums():
    module = emulator.build([emulator.HERE / "probes.cu"])

    def run(fault):
        sums = torch.zeros(2)
        module.swap_sums(VALUES.data_ptr(), sums.data_ptr(), fault)
        return sums

    return run


@pytest.mark.parametrize("fault", [NO_WAIT, NO_BARRIER])
def test_reading_too_early_gives_nan(swap_sums, fault):
    assert swap_sums(fault).isnan().any()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (MISALIGNED, "misaligned"),
        (OVERRUN, "beyond the block's shared memory"),
        (LOST_LANE, "not all 32 lanes"),
        (LOST_WARP, "not every thread"),
    ],
)
def test_a_fault_ends_only_its_own_launch(swap_sums, fault, message):
    with pytest.raises(RuntimeError, match=message):
        swap_sums(fault)
    assert torch.equal(swap_sums(NONE), VALUES.float().view(2, -1).sum(1).flip(0))
