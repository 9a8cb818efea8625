"""The built-in GPU templates."""

from warptune_tuner.kernels.cuda.templates.mma import MmaTemplate
from warptune_tuner.kernels.cuda.templates.wgmma import WgmmaTemplate
from warptune_tuner.kernels.template import Template
from warptune_tuner.ops.attention.template import MmaAttention, WgmmaAttention
from warptune_tuner.ops.conv2d.stencil import StencilTemplate
from warptune_tuner.ops.conv2d.strips import StripTemplate
from warptune_tuner.ops.conv2d_dgrad.stencil import DgradStencilTemplate
from warptune_tuner.ops.conv2d_wgrad.stencil import WgradStencilTemplate
from warptune_tuner.ops.conv2d_wgrad.strips import WgradStripTemplate
from warptune_tuner.ops.conv2d_wgrad.template import MmaWgradTemplate, WgmmaWgradTemplate
from warptune_tuner.ops.matmul_chain.template import ChainTemplate
from warptune_tuner.ops.moe.template import MoeTemplate

TEMPLATES: tuple[Template, ...] = (
    WgmmaTemplate(),
    MmaTemplate(staged=True),
    MmaTemplate(staged=False),
    ChainTemplate(),
    StencilTemplate(),
    DgradStencilTemplate(),
    WgradStencilTemplate(),
    StripTemplate(),
    WgradStripTemplate(),
    WgmmaWgradTemplate(),
    MmaWgradTemplate(),
    MoeTemplate(WgmmaTemplate()),
    MoeTemplate(MmaTemplate(staged=True)),
    WgmmaAttention(),
    MmaAttention(),
)
