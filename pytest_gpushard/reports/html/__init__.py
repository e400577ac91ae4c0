"""A merge's verdict as one HTML page that needs no network."""

from pytest_gpushard.reports.html.page import Background
from pytest_gpushard.reports.html.rendering import render_page

__all__ = ["Background", "render_page"]
