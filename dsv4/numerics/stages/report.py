"""Formats the comparison of a layer as text."""

from collections.abc import Iterator, Sequence

from dsv4.checkpoint.attention_layer import AttentionLayer
from dsv4.numerics.diagnosis.report import format_table
from dsv4.numerics.errors import ROW_ERROR_LIMIT
from dsv4.numerics.stages.layer_comparison import Stage

# A fixed scale is reported if its error exceeds that of per-call scales by this factor.
_FIXED_SCALE_ERROR_RATIO = 1.25


def format_scope(layer: AttentionLayer) -> Iterator[str]:
    yield f"Layer {layer.index} of {layer.checkpoint.path}, fed with token embeddings, through to the logits."
    yield "  The MoE is skipped, other layers are too, and a plain residual stands in for the hyper-connections."
    if layer.has_compressor:
        yield "  Attention covers the window only: the compressor and the indexer are skipped."
    if layer.read_sink() is None:
        yield f"  The checkpoint has no {layer.get_prefix('sink')}, so attention runs without a sink."


def format_errors(stages: Sequence[Stage]) -> Iterator[str]:
    rows = [["stage", "format", "kernel error", "format error", "built up"]]
    for stage in stages:
        kernel = f"{max(x.errors.worst_row for x in stage.comparisons):.1e}" if stage.comparisons else "no kernel"
        kernel += " WRONG" * bool(stage.failure) + " *" * stage.sampled
        format_error = f"{stage.format_error:.1e}" if stage.format_error else "-"
        rows.append([stage.name, stage.format_name, kernel, format_error, f"{stage.accumulated_error:.1e}"])
    yield from format_table(rows)
    yield "  Each is the worst row's relative error: of the kernel against float64 on the same bytes, of the format"
    yield "  against dequantized BF16, and of everything so far against dequantized BF16."
    if any(stage.sampled for stage in stages):
        yield "  * Too large to emulate: the kernel ran on some outputs, and the reference fed later stages."


def format_scales(stages: Sequence[Stage]) -> Iterator[str]:
    names = list(dict.fromkeys(name for stage in stages for name in stage.scalings))
    if names:
        yield "With NVFP4 activations, by where their scale comes from: error against dequantized BF16 (blocks clipped)"
        rows = [["stage", *names]]
        for stage in (stage for stage in stages if stage.scalings):
            scalings = (stage.scalings.get(name) for name in names)
            rows.append(
                [stage.name, *("-" if x is None else f"{x.error:.1e} ({x.clipped_fraction:.1%})" for x in scalings)]
            )
        yield from format_table(rows)


def format_logits(stage: Stage) -> Iterator[str]:
    yield "Logits of the last token"
    rows = [["", "largest", "spread", "non-finite", "top 5"]]
    for name, logits in zip(("BF16", "dsv4"), stage.output, strict=True):
        last = logits[-1].float()
        top = last.topk(min(5, len(last))).indices.tolist()
        rows.append([name, f"{last.max():.3g}", f"{last.std():.3g}", str(int((~last.isfinite()).sum())), str(top)])
    yield from format_table(rows)


def format_conclusion(stages: Sequence[Stage]) -> Iterator[str]:
    for name in ("warm-up", "calibrated"):
        for stage in stages:
            fixed = stage.scalings.get(name)
            if fixed and fixed.error > _FIXED_SCALE_ERROR_RATIO * (per_call := stage.scalings["per call"].error):
                yield (
                    f"A fixed {name} scale would first add error at {stage.name}: {fixed.error:.1e} against "
                    f"{per_call:.1e} per call, with {fixed.clipped_fraction:.1%} of blocks clipped."
                )
                break
    if failed_stage := next((stage for stage in stages if stage.failure), None):
        yield f"First stage that adds error: {failed_stage.name}, in its kernel."
    elif lossy := next((stage for stage in stages if stage.format_error > ROW_ERROR_LIMIT), None):
        yield "No kernel is wrong."
        yield f"First stage that adds error: {lossy.name}, by its format ({lossy.format_error:.1e})."
    else:
        yield "No stage adds error beyond rounding."
