"""Published recipes that are `grpo` or `dpo` with other defaults."""

from ..blocks import with_defaults
from .dpo import dpo
from .grpo import grpo

dapo = with_defaults(
    grpo,
    "dapo",
    "DAPO (arXiv 2503.14476): GRPO with dynamic sampling, a higher clip and a soft limit on length.",
    dynamic_sampling=True,
    clip_high=0.28,
    dual_clip=10.0,
    overlong_scale=1.0,
)
dr_grpo = with_defaults(
    grpo,
    "dr_grpo",
    "Dr. GRPO (arXiv 2503.20783): GRPO that divides neither by a group's spread nor by a response's length.",
    normalize_std=False,
    reduction="constant",
)
gspo = with_defaults(
    grpo,
    "gspo",
    "GSPO (arXiv 2507.18071): GRPO with one ratio for a whole response.",
    ratio="sequence",
    reduction="sample",
    clip=3e-4,
    clip_high=4e-4,
)
rloo = with_defaults(
    grpo,
    "rloo",
    "RLOO (arXiv 2402.14740): a response's baseline is the mean reward of the others in its group.",
    baseline="leave_one_out",
    normalize_std=False,
    reduction="constant",
)
ipo = with_defaults(dpo, "ipo", "IPO (arXiv 2310.12036): DPO with a squared loss.", loss_type="ipo")
