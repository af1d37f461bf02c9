import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DDPMScheduler,
    StableDiffusionImg2ImgPipeline,
    StableDiffusionPipeline,
)

import dualkern as dk
from dualkern.diffusers import DualScheduler
from tests.fused.networks import error, text_unet


@pytest.mark.parametrize("eta", [0.0, 0.7])
def test_a_stock_pipeline_draws_the_same_picture(eta):
    network = text_unet(sample_size=32)  # large enough for the blocks to be fused
    scheduler = DDIMScheduler(beta_schedule="scaled_linear", clip_sample=False, steps_offset=1)
    vae = AutoencoderKL(block_out_channels=(32,)).eval()
    pipe = StableDiffusionPipeline(vae, None, None, network, scheduler, None, None, None, False)
    prompts = dict(
        zip(("prompt_embeds", "negative_prompt_embeds"), torch.randn(2, 1, 5, 24), strict=True)
    )

    def draw():
        generator = torch.Generator().manual_seed(0)
        options = {"num_inference_steps": 4, "eta": eta, "output_type": "pt"}
        return pipe(**prompts, **options, generator=generator).images

    wanted = draw()
    pipe.scheduler = DualScheduler.from_config(pipe.scheduler.config)
    dk.fuse(pipe.unet)
    assert 0 < error(draw(), wanted) < 1e-4


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (StableDiffusionPipeline, {"num_inference_steps": 3}),
        (StableDiffusionPipeline, {"timesteps": [900, 450, 30], "eta": 0.5}),
        (StableDiffusionImg2ImgPipeline, {"num_inference_steps": 5, "strength": 0.6}),
    ],
)
def test_in_place_of_ddpm_scheduler(kind, options):
    config = {"clip_sample": False, "steps_offset": 1, "set_alpha_to_one": False}
    scheduler, vae = DDPMScheduler.from_config(config), AutoencoderKL(block_out_channels=(32,))
    pipe = kind(vae.eval(), None, None, text_unet(), scheduler, None, None, None, False)
    given = {"prompt_embeds": torch.randn(1, 5, 24), "guidance_scale": 1, "output_type": "latent"}
    if "strength" in options:
        given["image"] = torch.rand(1, 3, 8, 8)

    def draw():
        return pipe(**given, **options, generator=torch.Generator().manual_seed(0)).images

    wanted = draw()
    pipe.scheduler = DualScheduler.from_config(pipe.scheduler.config, eta=1.0)
    assert error(draw(), wanted) < 1e-4
