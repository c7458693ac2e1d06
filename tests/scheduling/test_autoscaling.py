"""The figure that an autoscaler follows. loadtests/autoscaling.py tries more workloads."""

from dataclasses import replace

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads import synthetic
from loadtests.autoscaling import Case, holds, settle
from tests.support.sizes import long_variant

SUMMARIES = synthetic.summaries()


@long_variant
@pytest.mark.parametrize(("connector", "spare"), [(True, 1), (False, 2)])
def test_an_autoscaler_settles_on_a_fleet_that_holds_with_little_to_spare(connector, spare):
    """The figure does not count on slices, so it errs on the high side with no connector."""
    case = Case("summaries", SUMMARIES, rate=1.4, first_size=4, seconds=600, connector=connector)
    sizes, attainment = settle(case, seed=1)
    assert attainment >= 0.9
    assert not holds(case, sizes[-1] - spare - 1, seed=1)


def test_an_autoscaler_grows_a_fleet_that_is_too_small_until_it_holds():
    sizes, attainment = settle(Case("code", synthetic.code(), 4, first_size=1, seconds=240), seed=1)
    assert attainment >= 0.9 and sizes[-1] in (2, 3)


def needed(requests, backends, at, policy="taichi"):
    simulator = Simulator([A100] * backends, Deployment(policy))
    simulator.run(requests, until=at)
    return simulator.scheduler.view.capacity.backends_needed()


def test_what_is_cached_is_not_counted_however_many_backends_there_are():
    requests = synthetic.Agents().sample(2, 300, seed=1)
    assert needed(requests, 8, at=100) < 1.2 * needed(requests, 1, at=100) < 1.2


def test_a_fleet_that_misses_is_too_small_whatever_the_model_says():
    """Plain routing needs far more backends for this load than the default policy does."""
    requests = SUMMARIES.sample(1.6, 400, seed=1)
    assert needed(requests, 4, at=200, policy="stock") > 4 > needed(requests, 4, at=200)


def test_the_misses_of_a_sudden_rise_in_load_do_not_inflate_the_figure():
    before, after = SUMMARIES.sample(0.5, 50, seed=1), SUMMARIES.sample(2, 500, seed=2)
    requests = before + [replace(r, at=r.at + 100) for r in after]
    assert needed(requests, 2, at=330) == pytest.approx(needed(requests, 6, at=330), rel=0.1)


def test_an_slo_that_no_fleet_could_meet_asks_for_no_more_backends():
    hopeless = synthetic.summaries(synthetic.slo("hasty", 0.05, 50)).sample(1.6, 400, seed=1)
    assert needed(hopeless, 4, at=200) < 4
