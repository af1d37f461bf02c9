"""Independent Gaussian pixels, whose best denoiser and whose bound are known."""

import math

import numpy as np
import torch

import dualkern as dk

STD = 0.15
SHORT = dk.Schedule.linear(40, 1e-3, 0.4)


def pixels(count=16, side=32):
    """Rounded to 8 bits."""
    x = STD * torch.randn(count, 1, side, side, generator=torch.Generator().manual_seed(0))
    return ((x.double() + 1) * 127.5).round() / 127.5 - 1


def levels(schedule):
    a = schedule.alphas_cumprod
    return a, torch.cat([a.new_ones(1), a[:-1]])


def uncertainty(a):
    """The variance of x0 given x_t."""
    return 1 / (1 / STD**2 + a / (1 - a))


def variance_range(schedule):
    """β̃, with that of t = 1 at t = 0, and β."""
    a, p = levels(schedule)
    small = (1 - a / p) * (1 - p) / (1 - a)
    return torch.cat([small[1:2], small[1:]]), 1 - a / p


def best_variance(schedule):
    """The v at which each step's variance is that of x_{t−1} given x_t."""
    (a, p), (small, large) = levels(schedule), variance_range(schedule)
    best = small + (p.sqrt() * large / (1 - a)) ** 2 * uncertainty(a)
    best[0] = uncertainty(a[0])
    return 2 * (best / small).log() / (large / small).log() - 1


def exact_model(prediction, schedule=SHORT, variance=None):
    def net(x_t, t):
        a, p = (x[t].view(-1, 1, 1, 1) for x in levels(schedule))
        x0 = x_t * a.sqrt() / (1 - a) * uncertainty(a)
        eps = (x_t - a.sqrt() * x0) / (1 - a).sqrt()
        out = {
            "sample": x0,
            "epsilon": eps,
            "v_prediction": a.sqrt() * eps - (1 - a).sqrt() * x0,
            "mean": (p.sqrt() * (1 - a / p) * x0 + (a / p).sqrt() * (1 - p) * x_t) / (1 - a),
            "dual": torch.cat([x0, eps, x_t], 1),
        }[prediction]
        if variance is not None:
            out = torch.cat([out, variance[t].view(-1, 1, 1, 1).expand_as(x_t)], 1)
        return out.to(x_t.dtype)

    return dk.Denoiser(net, schedule, prediction, learned_variance=variance is not None)


def bin_bits(centres, std):
    """−log₂ of a centred Gaussian's mass in the bins at these places."""
    edges = centres.abs().flatten() + torch.tensor([[-1], [1]]) / 255
    beyond = (edges / (std * 2**0.5)).erfc() / 2
    return -(beyond[0] - beyond[1]).log2()


def expected_reconstruction(schedule):
    """By quadrature over the error of the best estimate, under the decoder's β̃ at t = 1."""
    a = schedule.alphas_cumprod
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(40))
    std = ((1 - a[1] / a[0]) * (1 - a[0]) / (1 - a[1])).sqrt()
    return (weights * bin_bits(nodes * uncertainty(a[0]).sqrt(), std)).sum() / math.sqrt(math.tau)
