"""What runs when no table was fitted. docs/few-steps.md has the measurements behind the choice."""

SOLVER = "unipc"
NOISY_SOLVER = "ddim"  # the one that takes any eta

# Solvers that are not listed keep the spacing that they are usually published with.
SPACINGS = {"unipc": "tapered", "dpmpp-2m": "tapered"}
OTHER_SPACING = "trailing"
