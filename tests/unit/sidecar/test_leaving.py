"""A sidecar's last steps, which must fit into the margin of its pod's grace period."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from sidecar.app.sidecar import Sidecar


@pytest.mark.parametrize("impatient", [False, True])
async def test_a_frozen_heir_delays_neither_the_writes_to_etcd_nor_a_second_ctrl_c(impatient):
    sidecar, has_left = AsyncMock(_impatient=impatient), asyncio.Event()
    sidecar._ports.bequest.at_exit.side_effect = has_left.wait
    sidecar._membership.leave.side_effect = has_left.set
    await asyncio.wait_for(Sidecar._leave(sidecar), 60)
    assert (has_left.is_set(), sidecar._ports.bequest.at_exit.called) == (True, not impatient)
