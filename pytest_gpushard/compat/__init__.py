"""Every use of another project's private API, with one file for each project.

A new release of one of them can break these. ``tests/compat`` then names what has moved.
"""
