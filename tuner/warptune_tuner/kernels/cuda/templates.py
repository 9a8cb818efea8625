"""The built-in GPU templates."""

from warptune_tuner.kernels.cuda.plans.chain import ChainTemplate
from warptune_tuner.kernels.cuda.plans.mma import MmaTemplate
from warptune_tuner.kernels.cuda.plans.stencil import StencilTemplate
from warptune_tuner.kernels.cuda.plans.wgmma import WgmmaTemplate
from warptune_tuner.kernels.template import Template

TEMPLATES: tuple[Template, ...] = (
    WgmmaTemplate(),
    MmaTemplate(staged=True),
    MmaTemplate(staged=False),
    ChainTemplate(),
    StencilTemplate(),
)
