"""An online least-squares fit that starts from a guess, however wrong the guess's scale is."""

from collections.abc import Sequence

_SWEEPS = 3
# No sample can claim more than this many times the prediction once the fit has settled.
_OUTLIER = 3.0
SETTLED_AFTER = 8


class OnlineFit:
    """Fits `y = weights · x` with weights >= 0, minimising relative error and forgetting slowly.

    The prior gives only the proportions between the weights; its scale follows the data. That
    lets a fit made for a GPU settle on a CPU, a hundred times slower, within a few samples.
    """

    def __init__(self, prior: Sequence[float], typical: Sequence[float], memory: int) -> None:
        self.weights = list(prior)
        self.samples = 0
        self.scale = 1.0
        self._prior = list(prior)
        typical_y = sum(w * x for w, x in zip(prior, typical, strict=True))
        # The prior weighs as much as a fraction of one typical sample.
        self._ridge = [0.2 * (x / typical_y) ** 2 for x in typical]
        self._keep = 1 - 1 / memory
        self._xx = [[0.0] * len(prior) for _ in prior]
        self._xy = [0.0] * len(prior)

    def rescale(self, scale: float) -> None:
        """Takes a hint of scale from elsewhere, until there are samples of our own."""
        if not self.samples:
            self.scale = scale
            self.weights = [w * scale for w in self._prior]

    def start_from(self, samples: int, scale: float, weights: list[float]) -> None:
        sound = len(weights) == len(self.weights) and min(scale, *weights) > 0
        if sound and self.samples < min(samples, SETTLED_AFTER):
            self.samples, self.scale = min(samples, SETTLED_AFTER), scale
            self.weights, self._prior = list(weights), [w / scale for w in weights]

    def observe(self, x: Sequence[float], y: float) -> None:
        size = range(len(x))
        weights, keep = self.weights, self._keep
        predicted = sum([weights[i] * x[i] for i in size])
        if y <= 0 or predicted <= 0:
            return
        self.samples += 1
        if self.samples > SETTLED_AFTER:
            y = min(y, _OUTLIER * predicted)
            reference = predicted
        else:
            # Early samples are forgotten fast: they include a backend's warm-up.
            keep, reference = 0.7, max(y, predicted) if self.samples > 1 else y
        by_prior = sum([self._prior[i] * x[i] for i in size])
        self.scale *= (y / by_prior / self.scale) ** max(1 / self.samples, 0.05)
        importance = 1 / (reference * reference)
        for i in size:
            row, weighted = self._xx[i], x[i] * importance
            self._xy[i] = self._xy[i] * keep + weighted * y
            for j in size:
                row[j] = row[j] * keep + weighted * x[j]
        if self.samples == 1:
            weights[:] = [w * self.scale for w in self._prior]
        self._solve()

    def _solve(self) -> None:
        """Coordinate descent from the last solution, clamped at zero."""
        weights, scale = self.weights, self.scale
        size = range(len(weights))
        for _ in range(_SWEEPS):
            for i in size:
                row, ridge = self._xx[i], self._ridge[i] / (scale * scale)
                rest = self._xy[i] + ridge * self._prior[i] * scale
                for j in size:
                    if j != i:
                        rest -= row[j] * weights[j]
                weights[i] = max(rest / (row[i] + ridge), 1e-3 * self._prior[i] * scale)
