"""A beam search over gate choices, against the greedy gate at the same number of network calls.

At each step every kept state branches three ways: by the learned gate, by x̂ alone, and by ε̂ alone.
A branch is judged by how well the two heads agree at the state that it reaches, which needs
nothing but the model. The result is judged by its error against a 200-step solve of the same noise.

    python examples/beam_search.py [MODEL]
"""

import sys

import torch

import dualkern as dk


def beam_search(model: dk.Denoiser, x_T: torch.Tensor, steps: int, width: int):
    """Returns the images, and the network calls that each took."""
    schedule, channels, images = model.schedule, x_T.shape[1], torch.arange(len(x_T))
    timesteps = schedule.timesteps(steps, "trailing")
    beams, calls = x_T[None], 0  # beams × images × ...
    for t, t_prev in zip(timesteps, [*timesteps[1:], -1], strict=True):
        out = torch.stack([model(x, torch.full((len(x),), t)) for x in beams])
        calls += len(beams)
        x0, eps, _ = out.split([channels, channels, 1], 2)
        rebuilt = dk.q_sample(x0.flatten(0, 1), eps.flatten(0, 1), t, schedule).view_as(beams)
        best = (rebuilt - beams).square().flatten(2).mean(2).argsort(0)[:width]
        x = beams[best, images].flatten(0, 1)
        x0, eps, gate = out[best, images].flatten(0, 1).split([channels, channels, 1], 1)
        branches = [
            dk.dual_step(dk.Heads(x0, eps, logit), x, t, t_prev, schedule, clip=model.clip)
            for logit in (gate, torch.full_like(gate, 80), torch.full_like(gate, -80))
        ]
        beams = torch.cat(branches).view(-1, *x_T.shape)
    return beams[0], calls  # the best state, finished by the learned gate


@torch.no_grad()
def main(name: str = "fashion-mnist", num: int = 64) -> None:
    model = dk.load(name)
    x_T = torch.randn(num, *model.shape, generator=torch.Generator().manual_seed(0))
    wanted = dk.Sampler(model, 200, "ddim")(x_T)

    def report(label: str, calls: int, images: torch.Tensor) -> None:
        errors = 1000 * (images - wanted).square().flatten(1).mean(1)
        print(f"{label:24}{calls:3} calls: {errors.mean():5.1f} ± {errors.std() / num**0.5:.1f}")

    print(f"Squared error × 1000, on {num} noises")
    report("greedy, 5 steps", 5, dk.Sampler(model, 5, "ddim")(x_T))
    for width in (1, 2):
        images, calls = beam_search(model, x_T, 5, width)
        report(f"beam of {width}, 5 steps", calls, images)
        report(f"greedy, {calls} steps", calls, dk.Sampler(model, calls, "ddim")(x_T))


if __name__ == "__main__":
    main(*sys.argv[1:2])
