"""A Gaussian process for one reward over the candidates, so that a rollout also informs its neighbours."""

from itertools import product

import numpy as np
from scipy.spatial.distance import cdist

_LENGTHS = (0.15, 0.3, 0.6, 1.2, 2.4)
_AMPLITUDES = (0.1, 0.3, 1.0, 3.0)  # in units of one rollout's standard deviation


def _prior(distances: np.ndarray, length: float, amplitude: float) -> np.ndarray:
    """Matérn 3/2, plus an unknown level."""
    scaled = np.sqrt(3) * distances / length
    return amplitude**2 * (1 + scaled) * np.exp(-scaled) + 1


class Surrogate:
    """`mean` and `std` are [C]; `noise` is the standard deviation of one rollout."""

    def __init__(self, places: np.ndarray, candidates: np.ndarray, values: np.ndarray) -> None:
        """From the candidates' coordinates [C,D], and each scored rollout's candidate and reward."""
        seen, member, counts = np.unique(candidates, return_inverse=True, return_counts=True)
        means = np.bincount(member, values) / counts
        spare = len(values) - len(seen)
        within = np.square(values - means[member]).sum() / spare if spare else values.var()
        self.noise = float(np.sqrt(max(within, 1e-4 * values.var(), 1e-12)))
        distances, centred = cdist(places, places), (means - values.mean()) / self.noise

        among_seen = distances[np.ix_(seen, seen)]

        def misfit(choice: tuple[float, float]) -> float:
            observed = _prior(among_seen, *choice) + np.diag(1 / counts)
            return centred @ np.linalg.solve(observed, centred) + np.linalg.slogdet(observed)[1]

        prior = _prior(distances, *min(product(_LENGTHS, _AMPLITUDES), key=misfit))
        observed = prior[np.ix_(seen, seen)] + np.diag(1 / counts)
        gain = np.linalg.solve(observed, prior[seen]).T
        covariance = prior - gain @ prior[seen]
        self.mean = values.mean() + self.noise * gain @ centred
        self.std = self.noise * np.sqrt(np.maximum(0, covariance.diagonal()))
        self._root = self.noise * np.linalg.cholesky(covariance + 1e-8 * np.eye(len(places)))

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return self.mean + self._root @ rng.standard_normal(len(self.mean))
