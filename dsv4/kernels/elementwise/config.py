"""The configs of the elementwise kernels."""

from dataclasses import dataclass

from dsv4.kernels.common.config import SelfTestedConfig

MAX_NORM_WIDTH = 8192


@dataclass(frozen=True)
class NormConfig(SelfTestedConfig):
    use_pdl: bool
    """Use programmatic dependent launch (PDL), which needs Hopper or later."""

    module_name = "rms_norm"
    operation = "norm"


@dataclass(frozen=True)
class InsertConfig(SelfTestedConfig):
    is_hopper_or_later: bool
    """Use programmatic dependent launch (PDL) and the hardware conversion to E4M3."""

    module_name = "kv_insert"
    operation = "kv_insert"


@dataclass(frozen=True)
class QuantizeConfig(SelfTestedConfig):
    dtype: str
    writes_dequantized: bool
    """Write E2M1 value x block scale in the dtype of the input, for a GEMM without FP4 operands."""
    use_pdl: bool
    """Use programmatic dependent launch (PDL), which needs Hopper or later."""

    module_name = "quantize"
    operation = "quantize"
