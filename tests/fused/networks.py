"""Small diffusers networks in the configurations that people use."""

import torch
from diffusers import UNet2DConditionModel, UNet2DModel

BASE = {
    "sample_size": 8,
    "block_out_channels": (16, 32),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 8,
}
CONFIGS = {
    "plain": {},
    "ddpm": {"downsample_padding": 0, "attention_head_dim": None, "flip_sin_to_cos": False},
    "scale_shift": {"resnet_time_scale_shift": "scale_shift", "mid_block_scale_factor": 2},
    "classes": {"num_class_embeds": 5},
    "classes_as_time": {"class_embed_type": "timestep"},
    "odd_channels": {"block_out_channels": (18, 75), "norm_num_groups": 3, "attention_head_dim": 5},
    "resnet_resampling": {"downsample_type": "resnet", "upsample_type": "resnet"},
    "adm": {
        "down_block_types": ("ResnetDownsampleBlock2D",) * 2,
        "up_block_types": ("ResnetUpsampleBlock2D",) * 2,
        "resnet_time_scale_shift": "scale_shift",
    },
    "centered": {"center_input_sample": True, "add_attention": False, "dropout": 0.1},
    "learned_time": {"time_embedding_type": "learned", "num_train_timesteps": 1000},
}
# These have parts that stay diffusers' own.
PARTLY_FUSED = {
    "mish": {"act_fn": "mish"},
    "skip": {
        "down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D"),
        "up_block_types": ("AttnSkipUpBlock2D", "SkipUpBlock2D"),
        "time_embedding_type": "fourier",
        "block_out_channels": (128, 128),
    },
}


def shaken(network):
    """Fresh norms have gain 1 and bias 0, which would hide mistakes."""
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
    return network.eval()


def unet(name="plain", **changes):
    torch.manual_seed(0)
    return shaken(UNet2DModel(**BASE | (CONFIGS | PARTLY_FUSED)[name] | changes))


def labels_for(network, batch, device="cpu"):
    if network.class_embedding is None:
        return {}
    return {"class_labels": torch.arange(batch, device=device) % 5}


def text_unet(**changes):
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": 24,
    }
    return shaken(UNet2DConditionModel(**BASE | blocks | changes))


def error(found, wanted):
    """Relative L2."""
    found, wanted = found.detach().cpu().double(), wanted.detach().cpu().double()
    return float((found - wanted).norm() / wanted.norm())
