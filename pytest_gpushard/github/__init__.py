"""Call GitHub's REST API, and use the files and commands of GitHub Actions."""

from pytest_gpushard.github.client import GitHub, GitHubError

__all__ = ["GitHub", "GitHubError"]
