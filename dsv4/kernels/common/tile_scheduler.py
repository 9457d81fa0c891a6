"""The interface of the tile schedulers, which assign work tiles to the CTAs of a persistent kernel."""

from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

WorkTile_co = TypeVar("WorkTile_co", covariant=True)


class TileScheduler(Protocol[WorkTile_co]):
    """Each kernel defines its work tile: a NamedTuple of the coordinates and ranges that its mainloop needs."""

    def iterate_work_tiles(self) -> AbstractContextManager[WorkTile_co]:
        """A device loop over this CTA's work tiles: `with scheduler.iterate_work_tiles() as work_tile:`."""
