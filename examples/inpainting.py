"""Keeps the top half of some pictures and draws the rest anew. Writes inpainted.png."""

import matplotlib.pyplot as plt
import torch

import dualkern as dk

model = dk.load("fashion-mnist")
pictures = dk.Sampler(model, steps=10).sample(8)
known = (torch.arange(28) < 14)[:, None]


def put_back(x, t):
    """After each step the known part is replaced, at the noise level that the rest has reached."""
    noisy = pictures if t < 0 else dk.q_sample(pictures, torch.randn_like(x), t, model.schedule)
    return torch.where(known, noisy, x)


torch.manual_seed(0)
inpainted = dk.Sampler(model, steps=50, solver="ddpm", after_step=put_back).sample(8, seed=1)

rows = [torch.cat(list(images[:, 0]), 1) for images in (pictures, pictures * known, inpainted)]
with open("inpainted.png", "xb") as file:
    plt.imsave(file, torch.cat(rows), cmap="gray", vmin=-1, vmax=1)
