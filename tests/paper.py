"""The paper's equations, written literally with two means, in float64.

Nothing here shares code or algebra with the library.
"""

import torch


def levels(schedule, t, like):
    padded = torch.cat([torch.ones(1, dtype=torch.float64), schedule.alphas_cumprod])
    return padded[torch.as_tensor(t).cpu() + 1].view(-1, *[1] * (like.ndim - 1))


def variance(a, p, eta):
    return eta**2 * (1 - p) / (1 - a) * (1 - a / p)


def mean_from_x0(x0, x_t, a, p, eta, clip=None, keep=False):
    clipped = x0 if clip is None else x0.clamp(-clip, clip)
    eps = (x_t - a.sqrt() * (x0 if keep else clipped)) / (1 - a).sqrt()
    return p.sqrt() * clipped + (1 - p - variance(a, p, eta)).clamp(min=0).sqrt() * eps


def x0_from_eps(eps, x_t, a):
    return (x_t - (1 - a).sqrt() * eps) / a.sqrt()


def heads(out):
    channels = out.shape[1] // 2
    x0, eps, logit = out.split([channels, channels, 1], 1)
    return x0, eps, logit.sigmoid()


def q_sample(x0, noise, t, schedule):
    a = levels(schedule, t, x0)
    return a.sqrt() * x0 + (1 - a).sqrt() * noise


def dual_x0(out, x_t, t, schedule):
    x0, eps, r = heads(out)
    return r * x0 + (1 - r) * x0_from_eps(eps, x_t, levels(schedule, t, x_t))


def dual_step(out, x_t, t, t_prev, schedule, eta=0.0, noise=0.0, clip=None, keep=False):
    a, p = levels(schedule, t, x_t), levels(schedule, t_prev, x_t)
    if clip is None:
        x0, eps, r = heads(out)
        mu_x = mean_from_x0(x0, x_t, a, p, eta)
        mu_eps = mean_from_x0(x0_from_eps(eps, x_t, a), x_t, a, p, eta)
        mean = r * mu_x + (1 - r) * mu_eps
    else:
        mean = mean_from_x0(dual_x0(out, x_t, t, schedule), x_t, a, p, eta, clip, keep)
    return mean + variance(a, p, eta).sqrt() * noise


def single_x0(out, x_t, t, schedule, prediction):
    a = levels(schedule, t, x_t)
    if prediction == "epsilon":
        return x0_from_eps(out, x_t, a)
    if prediction == "v_prediction":
        return a.sqrt() * x_t - (1 - a).sqrt() * out
    if prediction == "mean":
        p = levels(schedule, t - 1, x_t)
        alpha = a / p
        return (out * (1 - a) - alpha.sqrt() * (1 - p) * x_t) / (p.sqrt() * (1 - alpha))
    return out


def ddim_step(out, x_t, t, t_prev, schedule, prediction, eta=0.0, noise=0.0, clip=None, keep=False):
    a, p = levels(schedule, t, x_t), levels(schedule, t_prev, x_t)
    x0 = single_x0(out, x_t, t, schedule, prediction)
    return mean_from_x0(x0, x_t, a, p, eta, clip, keep) + variance(a, p, eta).sqrt() * noise


def dual_loss(out, x0, noise, t, t_prev, schedule, eta=1.0, weights=(1, 1, 1), mask=1.0):
    """The total and the three terms, for each sample."""
    a, p = levels(schedule, t, x0), levels(schedule, t_prev, x0)
    x_t = q_sample(x0, noise, t, schedule)
    x0_head, eps_head, r = heads(out)
    mu = mean_from_x0(x0, x_t, a, p, eta).detach()
    mu_x = mean_from_x0(x0_head, x_t, a, p, eta).detach()
    mu_eps = mean_from_x0(x0_from_eps(eps_head, x_t, a), x_t, a, p, eta).detach()
    errors = x0_head - x0, eps_head - noise, mu - r * mu_x - (1 - r) * mu_eps
    terms = [(mask * error**2).flatten(1).mean(1) for error in errors]
    return [sum(weight * term for weight, term in zip(weights, terms, strict=True)), *terms]
