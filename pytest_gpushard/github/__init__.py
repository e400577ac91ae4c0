"""A small client for GitHub's REST API."""

from pytest_gpushard.github.client import GitHub
from pytest_gpushard.github.replies import GitHubError

__all__ = ["GitHub", "GitHubError"]
