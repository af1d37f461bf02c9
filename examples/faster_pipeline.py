"""A diffusers pipeline, sped up in two lines: python faster_pipeline.py [PIPELINE]"""

import sys
import time

import torch
from diffusers import DDPMPipeline

import dualkern as dk
from dualkern.diffusers import DualScheduler


def draw(label):
    start = time.perf_counter()
    images = pipe(8, torch.Generator().manual_seed(0), 10, output_type="pt").images
    print(f"{label}: {time.perf_counter() - start:.2f} s")
    return images


pipe = DDPMPipeline.from_pretrained(sys.argv[1] if sys.argv[1:] else "google/ddpm-cifar10-32")
before = draw("diffusers")

pipe.scheduler = DualScheduler.from_config(pipe.scheduler.config, eta=1.0)
dk.fuse(pipe.unet)

after = draw("with dualkern")
print(f"largest difference: {(after - before).abs().max():.1e}")
