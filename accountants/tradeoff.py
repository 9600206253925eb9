"""What a privacy profile implies for membership attacks: the trade-off curve and μ-GDP (Dong, Roth and Su, 2022)."""

from dataclasses import dataclass

import numpy as np

from dpgrad.accountants.gaussian import bisect, gaussian_delta


@dataclass(frozen=True)
class Curve:
    """Valid (ε, δ) pairs of one history, with ε rising from 0, and the μ it would have without subsampling."""

    epsilons: np.ndarray
    deltas: np.ndarray
    unamplified_mu: float

    def true_positive_rate(self, false_positive_rate: float) -> float:
        """Bound the true-positive rate of any attack that has this false-positive rate.

        Each (ε, δ) pair gives two bounds: TPR <= δ + exp(ε) FPR, and the same for the two negative rates.
        """
        direct = self.deltas + np.exp(np.minimum(self.epsilons, 700)) * false_positive_rate
        if false_positive_rate:
            # Where ε was capped to avoid overflow, the bound is too low.
            direct = direct[self.epsilons <= 700]
        mirrored = 1 - (1 - false_positive_rate - self.deltas) * np.exp(-self.epsilons)
        return float(min(direct.min(), mirrored.min(), 1))

    def fit_mu(self, slack: float) -> float:
        """Return a μ whose Gaussian δ, plus `slack`, is at least this history's δ at every ε >= 0."""
        if self.deltas[-1] > slack or not np.isfinite(self.unamplified_mu):
            return self.unamplified_mu
        above_slack = int(np.argmax(self.deltas <= slack))  # the number of pairs that constrain μ
        if not above_slack:
            return 0.0
        # Both curves fall, so comparing each δ with the Gaussian's at the next ε covers everything in between.
        needed_deltas = self.deltas[:above_slack] - slack
        next_epsilons = self.epsilons[1 : above_slack + 1]

        def is_above_curve(mu: float) -> bool:
            return (gaussian_delta(mu, next_epsilons, upper=False) >= needed_deltas).all()

        _, mu = bisect(is_above_curve, 0.0, self.unamplified_mu, tolerance=1e-7)
        return mu
