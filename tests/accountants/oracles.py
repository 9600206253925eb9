"""The true δ by methods that share nothing with the accountants: no lattice, no FFT, no Rényi bound."""

import json
from pathlib import Path

import mpmath
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, ndtri

DATA = Path(__file__).parents[1] / "fixtures"


def reference_cases(name):
    return json.loads((DATA / name).read_text())["cases"]


def filled(kind, history):
    accountant = kind()
    for sigma, rate, steps in history:
        accountant.step(noise_multiplier=sigma, sample_rate=rate, steps=steps)
    return accountant


def gaussian_delta(mu, epsilon):
    with mpmath.workdps(60):
        mu, epsilon = mpmath.mpf(mu), mpmath.mpf(epsilon)
        return mpmath.ncdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)


def one_step_delta(sigma, rate, epsilon, adding=False):
    """Closed form for one step, at any real ε."""
    with mpmath.workdps(60):
        rate, growth = mpmath.mpf(rate), mpmath.exp(epsilon)
        if adding:
            return 1 - growth + growth * one_step_delta(sigma, rate, -mpmath.mpf(epsilon))
        if growth <= 1 - rate:
            return 1 - growth
        return rate * gaussian_delta(1 / mpmath.mpf(sigma), mpmath.log(1 + (growth - 1) / rate))


def contour_delta(history, epsilon, scale, adding=False):
    """Invert the loss's Laplace transform along a vertical line, to about 1e-7 * `scale`.

    The transform decays only if there are enough steps.
    """
    laws = []
    for sigma, rate, steps in history:
        z = np.arange(-12, 1 / sigma - ndtri(1e-8 * scale / steps), 0.01)
        loss = np.log1p(rate * np.expm1(z / sigma - 0.5 / sigma**2))
        log_weights = -(z**2) / 2 + (0 if adding else loss)
        laws.append((-loss if adding else loss, log_weights - logsumexp(log_weights), steps))

    def log_integrand(s):
        total = -s * epsilon - np.log(s * (s + 1))
        for loss, log_weights, steps in laws:
            exponents = log_weights + np.multiply.outer(s, loss)
            peak = exponents.real.max()
            total = total + steps * (peak + np.log(np.exp(exponents - peak).sum(axis=-1)))
        return total

    saddle = np.exp(minimize_scalar(lambda x: log_integrand(np.exp(x)), bounds=(-12, 16), method="bounded").x)
    height = log_integrand(saddle)
    # The trapezoid rule folds in losses one period away, which a few rare, large steps can reach.
    period = 75 / saddle + 12 * max(loss.max() for loss, _, _ in laws)
    stride, total = 2 * np.pi / period, 0.5
    for block in range(1000):
        values = np.exp(log_integrand(saddle + 1j * stride * np.arange(1 + 32 * block, 33 + 32 * block)) - height)
        total += values.real.sum()
        if np.abs(values).max() < 1e-10 * abs(total):
            return float(np.exp(height) * total * stride / np.pi)
    raise ArithmeticError("The contour integral did not converge.")
