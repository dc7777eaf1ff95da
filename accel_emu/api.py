"""The public names, which `accel_emu` loads when the first of them is used."""

from accel_emu.context import Context
from accel_emu.errors import (
    ArgumentError,
    BackendError,
    BarrierError,
    CapacityError,
    DeadlockError,
    DivisionByZeroError,
    EmulatorError,
    ForeignTensorError,
    HardwareRuleError,
    KernelAssertionError,
    KernelError,
    MappingError,
    OutOfBoundsError,
    OutOfMemoryError,
    RaceError,
    RankMismatchError,
    ReadOnlyError,
    ShufflePatternError,
    UndefinedValueError,
    WrongEngineError,
)
from accel_emu.layout.dtypes import (
    bf16,
    f4e2m1,
    f8e4m3,
    f8e5m2,
    f16,
    f32,
    f64,
    i4,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)  # fmt: skip
from accel_emu.layout.expression import Padding
from accel_emu.layout.mapping import Axes, Mapping, axes
from accel_emu.layout.swizzle import Swizzle, SwizzleMode
from accel_emu.machine.arrays import as_numpy
from accel_emu.machine.device import device
from accel_emu.machine.dm import DmTensor, DmTensorView, DmTensorViewMut
from accel_emu.machine.hbm import HbmTensor, HbmTensorView, HbmTensorViewMut
from accel_emu.machine.host import HostTensor
from accel_emu.machine.spec import RNGD, ChipSpec
from accel_emu.machine.trace import Event, Trace
from accel_emu.plots import plot
from accel_emu.tensor_unit.adapter import i5, i9
from accel_emu.tensor_unit.contraction import LaneMode
from accel_emu.tensor_unit.engine import TuContext
from accel_emu.tensor_unit.registers import TrfTensor, VrfTensor
from accel_emu.tensor_unit.stream import Stream
from accel_emu.tensor_unit.switch import SwitchConfig
from accel_emu.tensor_unit.vector.operations import (
    BinaryArgMode,
    ClipBinaryOpF32,
    ClipBinaryOpI32,
    FpBinaryOp,
    FpMulAlu,
    FpTernaryOp,
    FpUnaryOp,
    FxpBinaryOp,
    InterSliceReduceOpF32,
    InterSliceReduceOpI32,
    IntraSliceReduceOpF32,
    IntraSliceReduceOpI32,
    LogicBinaryOpF32,
    LogicBinaryOpI32,
    TernaryArgMode,
)
from accel_emu.tensor_unit.vector.tags import (
    BitReq,
    Branched,
    Cmp,
    GroupId,
    Stash,
    TagGuard,
    TagMode,
)
from accel_emu.tiles.descriptor import TensorMapInterleave
from accel_emu.tiles.dma import DmaContext
from accel_emu.tiles.strided_tile import MatrixLayout, StageMemoryConfig, StridedTile
from accel_emu.tiles.tensor_map import TensorMap
from accel_emu.tiles.writer import TensorWriter, WriterConfig
from accel_emu.timing.profile import Profile
from accel_emu.timing.timeline import TimedEvent

__all__ = [
    "RNGD",
    "ArgumentError",
    "Axes",
    "BackendError",
    "BarrierError",
    "BinaryArgMode",
    "BitReq",
    "Branched",
    "CapacityError",
    "ChipSpec",
    "ClipBinaryOpF32",
    "ClipBinaryOpI32",
    "Cmp",
    "Context",
    "DeadlockError",
    "DivisionByZeroError",
    "DmTensor",
    "DmTensorView",
    "DmTensorViewMut",
    "DmaContext",
    "EmulatorError",
    "Event",
    "ForeignTensorError",
    "FpBinaryOp",
    "FpMulAlu",
    "FpTernaryOp",
    "FpUnaryOp",
    "FxpBinaryOp",
    "GroupId",
    "HardwareRuleError",
    "HbmTensor",
    "HbmTensorView",
    "HbmTensorViewMut",
    "HostTensor",
    "InterSliceReduceOpF32",
    "InterSliceReduceOpI32",
    "IntraSliceReduceOpF32",
    "IntraSliceReduceOpI32",
    "KernelAssertionError",
    "KernelError",
    "LaneMode",
    "LogicBinaryOpF32",
    "LogicBinaryOpI32",
    "Mapping",
    "MappingError",
    "MatrixLayout",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "Padding",
    "Profile",
    "RaceError",
    "RankMismatchError",
    "ReadOnlyError",
    "ShufflePatternError",
    "StageMemoryConfig",
    "Stash",
    "Stream",
    "StridedTile",
    "SwitchConfig",
    "Swizzle",
    "SwizzleMode",
    "TagGuard",
    "TagMode",
    "TensorMap",
    "TensorMapInterleave",
    "TensorWriter",
    "TernaryArgMode",
    "TimedEvent",
    "Trace",
    "TrfTensor",
    "TuContext",
    "UndefinedValueError",
    "VrfTensor",
    "WriterConfig",
    "WrongEngineError",
    "as_numpy",
    "axes",
    "bf16",
    "device",
    "f4e2m1",
    "f8e4m3",
    "f8e5m2",
    "f16",
    "f32",
    "f64",
    "i4",
    "i5",
    "i8",
    "i9",
    "i16",
    "i32",
    "i64",
    "plot",
    "u8",
    "u16",
    "u32",
    "u64",
]  # fmt: skip
