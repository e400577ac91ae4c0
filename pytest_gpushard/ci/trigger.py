"""What started a workflow, as far as the rules for its jobs care."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Trigger:
    workflow: str = ""
    branch: str = ""
    """For a pull request, the branch that it comes from."""
    tag: str = ""
    cron: str = ""
    author: str = ""
    body: str = ""
    labels: frozenset[str] = frozenset()

    @property
    def tagged_pull_request(self) -> int | None:
        match = re.fullmatch(r"ciflow/[^/]+/([0-9]{1,12})", self.tag)
        return int(match[1]) if match else None

    def asks_for(self, switch: str) -> bool:
        return switch in self.labels or f"[{switch}]" in self.body

    def about(self, request: Any) -> "Trigger":
        """With the facts of a pull request, as an event or the API gives it."""
        labels = _at(request, "labels")
        names = (text_at(label, "name") for label in labels) if isinstance(labels, list) else ()
        return replace(
            self,
            author=text_at(request, "user", "login"),
            body=text_at(request, "body"),
            labels=frozenset(names),
        )


def trigger_of(event: Mapping[str, Any], environ: Mapping[str, str]) -> Trigger:
    ref = environ.get("GITHUB_REF", "")
    trigger = Trigger(
        workflow=environ.get("GITHUB_WORKFLOW", ""),
        branch=environ.get("GITHUB_HEAD_REF") or _after("refs/heads/", ref),
        tag=_after("refs/tags/", ref),
        cron=text_at(event, "schedule") if environ.get("GITHUB_EVENT_NAME") == "schedule" else "",
    )
    return trigger.about(event.get("pull_request"))


def text_at(document: Any, *keys: str) -> str:
    """The text under these keys. Empty where an event holds null or nothing."""
    value = _at(document, *keys)
    return value if isinstance(value, str) else ""


def _at(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def _after(prefix: str, ref: str) -> str:
    return ref.removeprefix(prefix) if ref.startswith(prefix) else ""
