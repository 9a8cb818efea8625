"""The loader that fills each layout of a stage."""

from warptune_tuner.kernels.cuda.load import layout
from warptune_tuner.kernels.cuda.load.pixels import PixelIm2colLoader, PixelPatchLoader, PixelRunLoader
from warptune_tuner.kernels.cuda.load.producer_threads import (
    CpAsyncLoader,
    GatherLoader,
    PlaneLoader,
    WideningLoader,
)
from warptune_tuner.kernels.cuda.load.stage import Loader
from warptune_tuner.kernels.cuda.load.tma import (
    DynamicRowLoader,
    GatedRowLoader,
    HalvesLoader,
    Im2colLoader,
    PackedLoader,
    PartsLoader,
    PatchLoader,
    ResidentLoader,
    RowLoader,
    TransposedLoader,
)
from warptune_tuner.kernels.cuda.load.transposed_filter import (
    MirroredLoader,
    PhaseIm2colLoader,
    PhaseRowLoader,
)
from warptune_tuner.kernels.cuda.load.weights import BulkWeightLoader
from warptune_tuner.kernels.cuda.load.windows import WindowLoader

LOADERS: dict[type[layout.OperandLayout], type[Loader]] = {
    layout.GatedRowLayout: GatedRowLoader,
    layout.RowLayout: RowLoader,
    layout.PartsLayout: PartsLoader,
    layout.HalvesLayout: HalvesLoader,
    layout.DynamicRowLayout: DynamicRowLoader,
    layout.TransposedLayout: TransposedLoader,
    layout.Im2colLayout: Im2colLoader,
    layout.PatchLayout: PatchLoader,
    layout.CpAsyncLayout: CpAsyncLoader,
    layout.PlaneLayout: PlaneLoader,
    layout.WideningLayout: WideningLoader,
    layout.PackedLayout: PackedLoader,
    layout.PreparedLayout: BulkWeightLoader,
    layout.GatherLayout: GatherLoader,
    layout.WindowLayout: WindowLoader,
    layout.ResidentLayout: ResidentLoader,
    layout.MirroredLayout: MirroredLoader,
    layout.PhaseRowLayout: PhaseRowLoader,
    layout.PhaseIm2colLayout: PhaseIm2colLoader,
    layout.PixelRunLayout: PixelRunLoader,
    layout.PixelIm2colLayout: PixelIm2colLoader,
    layout.PixelPatchLayout: PixelPatchLoader,
}
