"""Probes of loads, copies, clusters and tensor cores. Shared memory has 32 KiB of data, then mbarriers."""

from itertools import product

from tests.integration.emulator.probes import Probe, TensorMapSpec

DATA = 32768
SHARED = DATA + 1024
COMPLETE_TX = "mbarrier::complete_tx::bytes"
SYNC = "fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;"
FIRST = "setp.eq.u32 q, t, 0;"


def format_vector(count, first=0):
    return "{" + ", ".join(f"v{first + i}" for i in range(count)) + "}"


def emit_hash(count):
    """Hash the first `count` registers into `r`, in an order-dependent way."""
    return "".join(f"shf.l.wrap.b32 r, r, r, 5; mad.lo.u32 r, r, 0x9E3779B1, v{i};" for i in range(count))


def emit_shared_hash(size):
    loads = (f"ld.shared.v4.b32 {format_vector(4)}, [x+{offset}]; {emit_hash(4)}" for offset in range(0, size, 2048))
    return f"mov.b32 r, 0; mad.lo.u32 x, t, 16, sm; {''.join(loads)} {SYNC}"


def emit_wait(index):
    name = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64"
    return f"{{ WAIT: {name} p, [sm+{DATA + 8 * index}], 0; @!p bra WAIT; }}"


def emit_expect_tx(index, size):
    return f"{FIRST} @q mbarrier.arrive.expect_tx.shared::cta.b64 _, [sm+{DATA + 8 * index}], {size};"


# Fills the data from the source, and gives mbarrier 0 a count of 128 and the next 31 a count of 1.
SETUP = (
    "mad.lo.u32 x, t, 16, sm; mad.wide.u32 d, t, 16, in;"
    + "".join(f"cp.async.cg.shared.global [x+{offset}], [d+{offset}], 16;" for offset in range(0, DATA, 2048))
    + f"{FIRST} selp.b32 y, 128, 1, q; setp.lt.u32 p, t, 32; mad.lo.u32 x, t, 8, sm;"
    + f"@p mbarrier.init.shared::cta.b64 [x+{DATA}], y; cp.async.wait_all; {SYNC}"
)
SCATTERED_ROW = "mul.lo.u32 x, t, 37; and.b32 x, x, 127; mad.lo.u32 x, x, 16, sm;"
PEER = "add.u32 z, rank, 1; and.b32 z, z, 3; mapa.shared::cluster.u32 z, sm, z;"
MATRICES = [(count, f"sync.aligned.m8n8.x{count}{trans}.shared.b16") for count in (1, 2, 4) for trans in ("", ".trans")]

LOADS = [
    SETUP,
    *(f"{SCATTERED_ROW} ld.shared.{ptx_type} r, [x+2];" for ptx_type in ("s8", "u8", "s16", "u16")),
    *(f"{SCATTERED_ROW} ldmatrix.{form} {format_vector(count)}, [x]; {emit_hash(count)}" for count, form in MATRICES),
    f"{SCATTERED_ROW} cvt.u64.u32 d, x; cvta.shared.u64 d, d; "
    f"ld.v2.b32 {format_vector(2)}, [d+8]; {emit_hash(2)} {SYNC}",
    *(
        f"mov.b64 {format_vector(2)}, da; mov.b64 {format_vector(2, 2)}, db; "
        f"{SCATTERED_ROW} stmatrix.{form} [x], {format_vector(count)};" + SYNC + emit_shared_hash(2048)
        for count, form in MATRICES
    ),
    f"{SCATTERED_ROW} st.shared.b8 [x+1], ha; st.shared.v2.b16 [x+4], {{hb, hc}}; {SYNC} {emit_shared_hash(2048)}",
    f"{SCATTERED_ROW} mad.wide.u32 d, t, 48, in; rem.u32 y, t, 17; cp.async.cg.shared.global [x], [d], 16, y;"
    "cp.async.ca.shared.global [x+2048], [d+4], 4; cp.async.ca.shared.global [x+2056], [d+8], 8;"
    f"cp.async.mbarrier.arrive.noinc.shared.b64 [sm+{DATA}]; {emit_wait(0)} {emit_shared_hash(4096)}",
    *(
        f"and.b32 x, t, 7; mad.lo.u32 x, x, 4, sm; red.shared.{name} [x], a; {SYNC} ld.shared.b32 r, [x]; {SYNC}"
        for name in ("add.u32", "min.s32", "xor.b32", "max.u32", "and.b32", "or.b32")
    ),
    *(
        f"mad.wide.u32 d, t, 4, out; st.global.b32 [d], a; atom.global.{name} x, [d], b{more}; ld.global.b32 r, [d];"
        "mad.lo.u32 r, x, 3, r;"
        for name, more in [("add.u32", ""), ("exch.b32", ""), ("cas.b32", ", c"), ("inc.u32", ""), ("dec.u32", "")]
    ),
]

CLUSTERS = [
    SETUP,
    "mov.b32 r, %cluster_nctarank; mov.b32 x, %clusterid.x; mad.lo.u32 r, r, 16, x; mad.lo.u32 r, r, 16, rank;",
    "mov.b32 r, sm;",
    f"{PEER} mov.b32 r, z;",
    f"{PEER} mad.lo.u32 x, t, 16, z; st.shared::cluster.v2.b32 [x], {{a, b}}; {SYNC} {emit_shared_hash(2048)}",
    f"and.b32 z, t, 3; mad.lo.u32 x, t, 16, sm; mapa.shared::cluster.u32 x, x, z; "
    f"ld.shared::cluster.b32 r, [x]; {SYNC}",
    f"{PEER} mad.lo.u32 x, t, 16, z; {emit_expect_tx(1, 2048)}"
    f"st.async.weak.shared::cluster.{COMPLETE_TX}.v4.b32 [x], {{c, b, a, t}}, [z+{DATA + 8}]; "
    f"{emit_wait(1)} {emit_shared_hash(2048)}",
    f"{PEER} {emit_expect_tx(2, 1024)} "
    f"@q cp.async.bulk.shared::cluster.shared::cta.{COMPLETE_TX} [z+2048], [sm+16], 1024, "
    f"[z+{DATA + 16}]; {emit_wait(2)} {emit_shared_hash(4096)}",
    f"{emit_expect_tx(3, 2048)} mad.lo.u32 x, rank, 512, sm; mad.wide.u32 d, rank, 4800, in; mov.b16 h, 15;"
    f"@q cp.async.bulk.shared::cluster.global.{COMPLETE_TX}.multicast::cluster [x], [d], 512, [sm+{DATA + 24}], h;"
    f"{emit_wait(3)} {emit_shared_hash(2048)}",
    f"{PEER} mad.lo.u32 x, t, 4, z; st.shared::cluster.b32 [x], c;"
    f"mbarrier.arrive.release.cluster.shared::cluster.b64 _, [z+{DATA}]; {emit_wait(0)} {emit_shared_hash(2048)}",
    f"mov.b32 x, %ctaid.x; mad.wide.u32 d, x, 4096, out; {FIRST}"
    "@q cp.async.bulk.global.shared::cta.bulk_group [d], [sm], 4096; cp.async.bulk.commit_group;"
    "cp.async.bulk.wait_group 0;"
    "@q cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [d+16], [sm+4096], 2048;"
    f"cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; {SYNC}",
]

# Each map, with the coordinates of the boxes that it loads or stores. Most boxes are partly out of bounds.
BOXES = [
    (TensorMapSpec("Uint16", (100, 50), (104,), (64, 16), 128), [(0, 0), (56, 40), (-8, -3)]),
    (TensorMapSpec("Uint16", (100, 50), (104,), (32, 16), 64), [(80, 3)]),
    (TensorMapSpec("Float32", (30, 50), (32,), (8, 24), 32), [(24, 30)]),
    (TensorMapSpec("Uint8", (200, 9, 7), (208, 2080), (48, 4, 3), 16), [(160, 6, 5), (0, 0, 9)]),
    (TensorMapSpec("BFloat16", (70, 5, 6, 3), (72, 432, 3024), (64, 2, 4, 2), 128), [(8, 4, 3, 1)]),
    (TensorMapSpec("Float16", (20, 3, 3, 3, 3), (24, 96, 384, 1536), (16, 2, 2, 2, 2), 16), [(8, 1, 2, 0, 1)]),
    (TensorMapSpec("Uint16", (104, 50), (112,), (64, 16), 128, writes=True), [(56, 40), (0, 2)]),
]


def generate_tma_cases():
    yield SETUP
    loads = 0
    for operand, (descriptor, box_coords) in enumerate(BOXES, 3):
        size = int(descriptor.dtype.lstrip("BFUloatin")) // 8
        for extent in descriptor.box:
            size *= extent
        for coords in box_coords:
            name, box = f"cp.async.bulk.tensor.{len(coords)}d", f"[${operand}, {{{', '.join(map(str, coords))}}}]"
            if descriptor.writes:
                yield (
                    f"{FIRST} @q {name}.global.shared::cta.bulk_group {box}, [sm+1024];"
                    "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                )
                continue
            loads += 1
            # The third box shows that the swizzle follows the address, and not the start of the box.
            start = 256 if loads == 3 else 0
            yield (
                f"{emit_expect_tx(loads, size)} @q {name}.shared::cluster.global.{COMPLETE_TX} [sm+{start}], {box}, "
                f"[sm+{DATA + 8 * loads}]; {emit_wait(loads)} {emit_shared_hash(4096)}"
            )


def emit_wgmma(ptx_type, columns, swizzle_bytes, transposes=(0, 0), in_registers=False, start=0):
    count, k_size = columns // 2, {"tf32": 8, "e4m3": 32}.get(ptx_type, 16)
    fields = (
        2048 >> 4 << 16
        | (8 * swizzle_bytes if swizzle_bytes > 16 else 256) >> 4 << 32
        | {16: 0, 128: 1, 64: 2, 32: 3}[swizzle_bytes] << 62
    )
    flags = "".join(f", {flag}" for flag in transposes[in_registers:]) if k_size == 16 else ""
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{k_size}.f32.{ptx_type}.{ptx_type} {format_vector(count)}"
    a = "{a, b, c, a}" if in_registers else "d"
    return (
        f"shr.u32 x, sm, 4; cvt.u64.u32 d, x; add.u64 d, d, {fields + start // 16:#x}; add.u64 e, d, 512;"
        f"wgmma.fence.sync.aligned; {name}, {a}, e, 0, 1, 1{flags}; {name}, {a}, d, 1, -1, 1{flags};"
        f"wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; "
        f"{emit_integer_conversion(count)} {emit_hash(count)}"
    )


def emit_integer_conversion(count):
    return "".join(f"cvt.rzi.s32.f32 v{i}, v{i};" for i in range(count))


def emit_mma(ptx_type, k_size, registers):
    operands = "{a, b, c, a}, {c, b}" if registers == 4 else "{a, b}, {c}"
    name = f"mma.sync.aligned.m16n8k{k_size}.row.col.f32.{ptx_type}.{ptx_type}.f32"
    start = "".join(f"add.u32 x, t, {1000 * i}; cvt.rn.f32.u32 v{i}, x;" for i in range(4))
    accumulator = format_vector(4)
    return f"{start} {name} {accumulator}, {operands}, {accumulator}; {emit_integer_conversion(4)} {emit_hash(4)}"


SPANS = (16, 32, 64, 128)
MMA_CASES = {
    "bf16": [
        emit_mma("bf16", 16, 4),
        emit_mma("bf16", 8, 2),
        *(emit_wgmma("bf16", 72, swizzle_bytes, both) for swizzle_bytes, both in product(SPANS, [(0, 0), (1, 1)])),
        *(emit_wgmma("bf16", 16, 128, (0, flag), in_registers=True) for flag in (0, 1)),
        emit_wgmma("bf16", 8, 128, (1, 0), start=2048),
        emit_wgmma("bf16", 8, 128, start=96),
        emit_wgmma("bf16", 8, 128, start=256),
        emit_wgmma("bf16", 256, 64),
    ],
    "f16": [emit_mma("f16", 16, 4), emit_wgmma("f16", 24, 128, (0, 1))],
    "tf32": [
        emit_mma("tf32", 8, 4),
        emit_mma("tf32", 4, 2),
        emit_wgmma("tf32", 16, 128),
        emit_wgmma("tf32", 16, 32, in_registers=True),
    ],
    "e4m3": [emit_mma("e4m3", 32, 4), emit_wgmma("e4m3", 16, 128), emit_wgmma("e4m3", 16, 64, in_registers=True)],
}

EXACT = {
    "loads": Probe(tuple(LOADS), shared_bytes=SHARED),
    "clusters": Probe(tuple(CLUSTERS), ctas=8, cluster=4, shared_bytes=SHARED),
    "tensor copies": Probe(
        tuple(generate_tma_cases()), shared_bytes=SHARED, maps=tuple(descriptor for descriptor, _ in BOXES)
    ),
    **{
        f"{ptx_type} mma": Probe((SETUP, *cases), ptx_type, shared_bytes=SHARED)
        for ptx_type, cases in MMA_CASES.items()
    },
}
