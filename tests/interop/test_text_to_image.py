import pytest
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline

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
