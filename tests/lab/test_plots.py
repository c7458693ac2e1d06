"""The scatter shows each request against its own SLOs."""

from matplotlib.figure import Figure

from gateway.lab.outcomes import Outcome
from gateway.lab.plots import plot
from gateway.lab.workloads.base import Request
from gateway.scheduling.types import Slo


def test_a_prompt_within_its_allowance_is_drawn_inside_the_box(monkeypatch, tmp_path):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    request = Request(3000, 10, slo=Slo("chat", 1.0, 0.1, ttft_per_1k=1.0))
    outcome = Outcome(request, ttft=2.0, tpot=0.05, allowance=request.allowance)
    plot(tmp_path / "a.png", "", {"taichi": [(1.0, 1.0)]}, {"taichi": [outcome]}, 1.0)
    assert figures[0].axes[1].collections[0].get_offsets().tolist() == [[0.5, 0.5]]
