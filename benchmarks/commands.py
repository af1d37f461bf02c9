"""Each command's seconds from start to exit, small and large, on random pictures."""

import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

PHOTOS, PHOTO_SIZE = 400, (500, 375)
EXTRACTOR = "--extractor timm:resnet18.a1_in1k --extractor-size 64"
IMPORTS = "-c 'import torch; from diffusers import UNet2DModel'"
COMMANDS = f"""
--help
doctor
sample --num 1 --out one.png
sample --num 1500 --steps 3 --out images
sample --num 1500 --steps 3 --out images.npz
train photos --out short --size 24 --steps 1 --batch-size 2 --prediction epsilon
train photos --out long --size 40 --steps 50 --batch-size 24 --prediction epsilon
upgrade short --data photos --num 16 --out small-dual
upgrade long --data photos --num 500 --out large-dual
tune fashion-mnist --steps 2 --num 4 --out small-tuned
tune fashion-mnist --steps 4 7 12 --out large-tuned
tune large-dual --steps 4 --data photos --out matched
eval fashion-mnist --data images --num 8 --data-num 8 {EXTRACTOR}
eval images --data images.npz {EXTRACTOR}
eval fashion-mnist --data images --bound --num 2 --bound-steps 4
eval fashion-mnist --data images --bound --num 100 --bound-steps 50
inspect --num 2 --steps 3 --out small-figures
inspect --data images --out large-figures
"""


def seconds(arguments: str, folder: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, *shlex.split(arguments)]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    with TemporaryDirectory() as folder:
        Path(folder, "photos").mkdir()
        coarse = np.random.default_rng(0).integers(256, size=(PHOTOS, 6, 8, 3), dtype=np.uint8)
        for index, pixels in enumerate(coarse):
            Image.fromarray(pixels).resize(PHOTO_SIZE).save(Path(folder, f"photos/{index}.jpg"))
        print(f"{seconds(IMPORTS, folder):6.2f} s  importing torch and diffusers' U-Net")
        for command in COMMANDS.strip().splitlines():
            print(f"{seconds(f'-m dualkern {command}', folder):6.2f} s  {command}", flush=True)


if __name__ == "__main__":
    main()
