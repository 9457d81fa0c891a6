"""A module for each family of instructions. Importing one registers its decoders."""

from dsv4.emulator.instructions import (  # noqa: F401
    arithmetic,
    atomics,
    bits,
    cluster_launch_control,
    compare,
    control,
    convert,
    copies,
    load_store,
    mbarrier,
    mma,
    printf,
    sync,
    tcgen05,
    tma,
    tmem,
    warp_collectives,
    wgmma,
)
