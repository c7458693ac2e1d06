"""The load tests of batches, at their smallest."""

import pytest

from loadtests import batches
from loadtests.rig import Rig
from tests.support.sizes import long_variant


@long_variant
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_batch_outlives_sigkill(replicas):
    with Rig() as rig:
        found = batches.kills(rig, rig.path(), replicas, faults=replicas, seed=19, requests=40)
    assert found["batches, all whole"] >= 1


@long_variant
def test_size_gives_its_figures():
    with Rig() as rig:
        found = batches.size(rig, rig.path(), requests=50, seconds=0)
    assert found["input, MB"] == 0.2 and found["longest beside the batch, ms"]["gap"]
