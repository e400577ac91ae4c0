"""Read, write, import and refresh recorded durations.

A pytest run needs only ``load_table``, so nothing else is imported here.
"""

from pytest_gpushard.timings.table import LoadedTable, load_table, moved_files

__all__ = ["LoadedTable", "load_table", "moved_files"]
