"""Judge a run of the mode stress or sanitize from the suite's own log."""

from collections import Counter

NIGHT_TRIES = 8


def judge_night(scenario, log, verdict):
    """The merge is red exactly if a hidden bug has shown, and each other test had all its tries."""
    (group,) = verdict["groups"]
    functions = {label: each for each in scenario.functions for label in each.labels}
    shown = {each["target"] for each in log if each["event"] in ("fail", "overrun")}
    tries = Counter(each["target"] for each in log if each["point"] == "attempt")
    if scenario.night == "stress":
        # Only the sanitizer overrules a mark or quarantine.
        excused = {x for x, each in functions.items() if each.mark == "xfail" or each.quarantined}
        counted = shown - excused
        causes = [each["cause"] for each in group["stress"].values() if each["cause"]]
        if causes != ["seed"] * len(shown):
            yield f"the causes of {shown} were given as {causes}"
    else:
        counted = shown
    if verdict["status"] != ("failed" if counted else "passed"):
        yield f"the merge says {verdict['status']}, and hidden bugs have shown in {shown}"
    for label, function in functions.items():
        wanted = NIGHT_TRIES if scenario.night == "stress" and function.mark != "xfail" else 1
        if label not in shown and tries[label] != wanted:
            yield f"{label} had {tries[label]} tries"
