"""Named scenarios for the generated test of the whole loop, and a few drawn ones.

``play`` judges each from the suite's own log. Each test then checks that its scenario has really
reached the shape that it is named for.
"""

import json
import signal
import sys
from dataclasses import replace

import pytest

from tests.fakes import needs_triton
from tests.loop.draws import draw
from tests.loop.play import TOKEN
from tests.loop.queue_play import play_for
from tests.loop.scenario import TRIES, Fault, Function, Scenario

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")

FEW = ["v0", "v1", "v2"]
MANY = [f"v{number}" for number in range(12)]
"""Two processes are all but sure to put this many values in different orders."""
TWO_FILES = [Function("test_0"), Function("test_1", "test_b.py")]
REPEAT_NEW = f"--gpushard-repeat-new={TRIES}"


@pytest.fixture
def play(tmp_path):
    def run(scenario):
        game = play_for(scenario, tmp_path)
        complaints = game.run()
        print(*game.transcript, sep="\n")
        assert complaints == []
        return game

    return run


def logged(game, point, field="event", **wanted):
    """Return one field of each event at a point, in order."""
    wanted["point"] = point
    return [each[field] for each in game.log() if wanted.items() <= each.items()]


def records(game, kind):
    """Return the receipts' records of one type."""
    lines = [line for file in game.runs.glob("*.jsonl") for line in file.read_text().splitlines()]
    return [each for each in map(json.loads, lines) if each["type"] == kind]


def timed_files(game):
    timings = json.loads((game.project / "gpushard-timings.json").read_text())
    return timings["configs"]["default"]["files"]


@needs_triton
@pytest.mark.parametrize("seed", range(4))
def test_the_merge_agrees_with_what_really_ran(play, seed):
    assert play(draw(seed)).log()


# Faults that the product once had

CRASH_AT_EXIT = Scenario(TWO_FILES, workers=2, faults=[Fault("atexit", "", ["crash", "kill"])])


def test_workers_that_die_as_python_exits_fail_the_run(play):
    game = play(CRASH_AT_EXIT)
    assert logged(game, "call") == ["ok", "ok"]
    assert sorted(logged(game, "atexit")) == ["crash", "kill", "ok"]  # The controller ends well.
    assert game.problems == {"exit-status"}


WORKERS_DISAGREE_ON_IDS = Scenario(
    [
        Function("test_0", parameters="shuffled", values=MANY, mark="serial"),
        Function("test_1", parameters="shuffled", values=MANY),
    ],
    workers=2,
)


def test_workers_that_order_parameters_differently_run_each_value_once(play):
    game = play(WORKERS_DISAGREE_ON_IDS)
    assert len(set(logged(game, "shuffle", "target"))) > 2  # Each worker shuffles twice.
    assert len(set(logged(game, "call", "pid"))) > 1
    assert sorted(logged(game, "call", "target")) == sorted(game.scenario.labels)
    assert game.is_green


SHARDS_DISAGREE_ON_IDS = Scenario(
    [Function("test_0", parameters="list of set", values=MANY)],
    shards=3,
    in_ci=True,
    has_timings=True,
)
SERIAL_WORKER_DISAGREES_WITH_ITS_SHARD = replace(
    SHARDS_DISAGREE_ON_IDS,
    functions=[Function("test_0", parameters="shuffled", values=MANY, mark="serial")],
    shards=2,
)


def test_a_value_that_shards_lose_between_them_is_noticed(play):
    game = play(SHARDS_DISAGREE_ON_IDS)
    assert len(set(logged(game, "call", "job"))) == 3
    assert set(logged(game, "call", "target")) < set(game.scenario.labels)
    assert game.problems == {"lost-values"}


def test_a_later_worker_with_other_values_under_its_shards_ids_fails_the_run(play):
    game = play(SERIAL_WORKER_DISAGREES_WITH_ITS_SHARD)
    assert len(set(logged(game, "shuffle", "target"))) == 4  # Each shard has had two workers.
    assert any(game.statuses.values())
    assert not game.is_green


RETRY_SKIPS = Scenario(
    [Function("test_0")],
    options=["--reruns=1"],
    faults=[Fault("setup", "test_0:v0", ["fail", "skip"])],
)
RETRY_XFAILS = Scenario(
    [Function("test_0", mark="flaky(1)")], faults=[Fault("setup", "test_0:v0", ["fail", "xfail"])]
)


@pytest.mark.parametrize("scenario", [RETRY_SKIPS, RETRY_XFAILS], ids=["skips", "xfails"])
def test_a_retry_that_dodges_the_test_does_not_make_up_for_its_failure(play, scenario):
    game = play(scenario)
    assert logged(game, "setup") == scenario.faults[0].visits
    assert game.verdict["status"] == "failed"


STALE_RECEIPT = Scenario(TWO_FILES, workers=2, mishap="stale")


def test_an_old_receipt_does_not_stand_in_for_a_run_whose_conftest_is_broken(play):
    game = play(STALE_RECEIPT)
    assert [each["outcome"] for each in records(game, "attempt")] == ["passed", "passed"]
    assert (game.log(), list(game.statuses.values())) == ([], [pytest.ExitCode.USAGE_ERROR])
    assert not game.is_green


SHARED_TEARDOWN_HANGS = Scenario(
    [
        Function("test_0", fixtures=["module"], mark="flaky(1)", quarantined=True),
        Function("test_1", mark="xfail"),
        Function("test_2", "test_b.py"),
    ],
    options=["--reruns=1"],
    faults=[Fault("shared-teardown", "module", ["hang"])],
)


def test_no_retry_or_mark_covers_a_hang_in_a_shared_teardown(play):
    game = play(SHARED_TEARDOWN_HANGS)
    # A retry of test_1 would pass, since only test_0 sets the fixture up.
    assert logged(game, "shared-teardown", "test", event="hang") == ["test_1:v0"]
    assert logged(game, "call", "target") == game.scenario.labels
    assert game.verdict["status"] == "failed"


FAILED_VALUE_GETS_ANOTHER_ID = Scenario(
    [Function("test_0", parameters="rotated", values=FEW)],
    in_ci=True,
    faults=[Fault("call", "test_0:v1", ["hang", "skip"])],
    mishap="rerun",
)


def test_a_value_that_failed_cannot_skip_under_another_id_in_a_re_run(play):
    game = play(FAILED_VALUE_GETS_ANOTHER_ID)
    assert logged(game, "call", target="test_0:v1") == ["hang", "skip"]
    assert len(set(logged(game, "call", "id", target="test_0:v1"))) == 2
    assert list(game.statuses.values()) == [0]
    assert game.problems == {"failed-then-skipped"}


# Mishaps, new tests and polluters

CUT_RECEIPT = Scenario(TWO_FILES, shards=2, workers=0, in_ci=True, mishap="cut")
SECOND_COMMAND = Scenario(TWO_FILES, workers=0, in_ci=True, mishap="second command")
CRASH_AND_RE_RUN = replace(
    SECOND_COMMAND, faults=[Fault("call", "test_0:v0", ["crash", ""])], mishap="rerun"
)


def test_a_receipt_that_is_cut_off_proves_nothing(play):
    game = play(CUT_RECEIPT)
    assert list(game.statuses.values()) == [0, 0]
    assert game.verdict["status"] == "incomplete"


@pytest.mark.parametrize(
    ("scenario", "calls"),
    [(SECOND_COMMAND, ["ok"] * 4), (CRASH_AND_RE_RUN, ["crash", "ok", "ok"])],
    ids=["second command", "re-run"],
)
def test_two_runs_of_one_shard_can_be_green(play, scenario, calls):
    game = play(scenario)
    assert logged(game, "call") == calls
    assert game.is_green


KILLED_AND_RESUMED = Scenario(
    [Function("test_0", parameters="plain", values=FEW)],
    workers=0,
    in_ci=True,
    mishap="kill controller and resume",
    unlucky_test="test_0:v1",
)


def test_a_killed_run_is_resumed_where_it_died(play):
    game = play(KILLED_AND_RESUMED)
    assert logged(game, "call", job="1") == ["ok", "kill controller"]
    assert logged(game, "call", "target", job="2") == ["test_0:v1", "test_0:v2"]
    assert game.is_green


NEW_TEST = Scenario(
    [Function("test_0", parameters="shuffled", values=FEW), Function("test_1")],
    workers=0,
    options=["--reruns=2", REPEAT_NEW],
    has_timings=True,
    new="test_0",
)


def test_each_value_of_a_new_test_is_repeated(play):
    game = play(NEW_TEST)
    new, old = (each.labels for each in game.scenario.functions)
    assert sorted(logged(game, "call", "target")) == sorted(new * TRIES + old)
    assert game.is_green


POLLUTER_FROM_A_SET = Scenario(
    [Function("test_0", parameters="set", values=MANY), Function("test_1")],
    in_ci=True,
    faults=[Fault("call", "test_0:v1", ["pollute"])],
)


def test_bisect_names_a_polluter_whose_id_depends_on_the_hash_seed(play):
    game = play(POLLUTER_FROM_A_SET)
    assert logged(game, "call", target="test_1:v0")[0] == "fail"
    assert game.bisected == logged(game, "call", "id", target="test_0:v1", job="1")


# A queue

QUEUE = Scenario(
    [Function("test_0", parameters="set", values=FEW), Function("test_1", "test_b.py")],
    shards=2,
    in_ci=True,
    has_queue=True,
    unlucky_test="test_1:v0",
)
QUEUE_SHARD_KILLED = replace(QUEUE, mishap="killed")
QUEUE_SHARD_PAUSED = replace(QUEUE, mishap="paused")
QUEUE_SERVER_RESTARTED = replace(QUEUE, mishap="restarted server")
QUEUE_WITH_SETS_IN_THE_TIMINGS = replace(
    QUEUE,
    functions=[Function("test_0", parameters="plain", values=MANY, mark="serial")],
    options=["-n0"],
    has_timings=True,
)


def test_another_shard_takes_over_from_a_killed_one(play):
    game = play(QUEUE_SHARD_KILLED)
    assert game.statuses == {"1": -signal.SIGKILL, "2": 0}
    assert logged(game, "call", "job", target="test_1:v0") == ["1", "2"]
    assert game.is_green


def test_another_shard_takes_over_from_a_paused_one_that_comes_back(play):
    game = play(QUEUE_SHARD_PAUSED)
    assert game.statuses == {"1": 0, "2": 0}
    assert logged(game, "call", "job", target="test_1:v0") == ["1", "2"]
    assert game.is_green


def test_a_queue_that_the_server_has_lost_is_opened_again(play):
    game = play(QUEUE_SERVER_RESTARTED)
    assert len({each["queue"] for each in records(game, "plan")}) == 2
    assert game.statuses["2"] == 0
    assert game.is_green


def test_shards_share_one_queue_whatever_their_hash_seeds(play):
    game = play(QUEUE_WITH_SETS_IN_THE_TIMINGS)
    assert len(timed_files(game)["test_a.py"]["alone"]) == len(MANY)  # A set, once it is read.
    first, second = (each["queue"] for each in records(game, "plan"))
    assert first == second
    assert game.is_green


# Coverage, secrets and moved files

COVERAGE_NEEDS_BOTH_SHARDS = Scenario(TWO_FILES, shards=2, workers=0, coverage="full")
COVERAGE_OF_A_REPLACED_ATTEMPT = replace(
    COVERAGE_NEEDS_BOTH_SHARDS,
    in_ci=True,
    faults=[Fault("setup", f"test_{number}:v0", ["", "skip"]) for number in range(2)],
    mishap="rerun",
)


def test_shards_meet_a_threshold_together(play):
    game = play(COVERAGE_NEEDS_BOTH_SHARDS)
    assert logged(game, "call", "job") == ["1", "2"]
    assert game.verdict["groups"][0]["coverage"]["percent"] == 100
    assert game.is_green


def test_a_line_that_only_a_replaced_attempt_ran_is_not_covered(play):
    game = play(COVERAGE_OF_A_REPLACED_ATTEMPT)
    assert logged(game, "setup") == ["ok", "ok", "skip"]
    assert game.verdict["groups"][0]["coverage"]["percent"] == 75
    assert game.problems == {"low-coverage"}


SECRET_IN_AN_ID_AND_A_FAILURE = Scenario(
    [Function("test_0", parameters="secret", values=FEW)],
    options=["--gpushard-store=../store"],
    has_timings=True,
    faults=[Fault("call", "test_0:v1", ["fail"])],
)


def test_a_secret_in_an_id_and_a_failure_reaches_no_file(play):
    game = play(SECRET_IN_AN_ID_AND_A_FAILURE)
    assert all(TOKEN in each for each in logged(game, "call", "id"))
    (failure,) = game.verdict["groups"][0]["failures"]
    assert failure["test"] == "test_a.py::test_0[v1-***LOOP_TOKEN]"
    assert "drawn to fail with ***" in failure["message"]
    assert [each["timed"] for each in records(game, "plan")] == [len(FEW)]


MOVED_FILE = Scenario(
    [Function("test_0", quarantined=True), Function("test_1"), Function("test_2", "test_b.py")],
    shards=2,
    workers=0,
    options=[REPEAT_NEW],
    has_timings=True,
    faults=[Fault("call", "test_0:v0", ["fail"])],
    moved="test_a.py",
)


def test_a_moved_file_keeps_its_timings_and_its_quarantine_and_is_not_new(play):
    game = play(MOVED_FILE)
    assert timed_files(game).keys() == {"test_a.py", "test_b.py"}
    assert logged(game, "call", "id", event="fail") == ["moved/test_a.py::test_0"]
    assert logged(game, "call", target="test_1:v0") == ["ok"]
    assert sum(each["timed"] for each in records(game, "plan")) == 3
    assert game.is_green


# Memory peaks and autotuning

LARGE_TEST_CRASHES = Scenario(
    [Function("test_0", gib=60), Function("test_1", parameters="plain", values=FEW, gib=30)],
    workers=2,
    options=["--reruns=1"],
    has_timings=True,
    faults=[Fault("call", "test_0:v0", ["crash", ""])],
    autotune="reuse",
)
FIRST_CONFIG_AND_A_RESUME = Scenario(
    TWO_FILES, workers=0, in_ci=True, mishap="resume", autotune="first"
)


@needs_triton
def test_the_retry_of_a_large_test_has_the_gpu_to_itself_and_the_recorded_winner(play):
    game = play(LARGE_TEST_CRASHES)
    assert logged(game, "call", "target")[-2:] == ["test_0:v0"] * 2
    assert logged(game, "memory", "target", test="test_0:v0") == [60, 60]
    assert len(logged(game, "launch")) == 5
    assert game.is_green


@needs_triton
def test_a_resumed_run_still_reports_the_shortcut_behind_its_reused_passes(play):
    game = play(FIRST_CONFIG_AND_A_RESUME)
    assert logged(game, "launch", "job") == ["1", "1"]
    assert game.verdict["groups"][0]["autotuning"] == {"tuned": 0, "reused": 0, "first": 1}


# The nightly modes


@pytest.mark.parametrize(("night", "bug"), [("stress", "unlucky"), ("sanitize", "overrun")])
def test_a_hidden_bug_fails_the_night_in_spite_of_retries(play, night, bug):
    functions = [Function("test_0", parameters="secret", values=FEW, fixtures=["module"])]
    faults = [Fault("teardown", f"test_0:{value}", [bug]) for value in FEW[1:]]
    game = play(Scenario(functions, options=["--reruns=2"], faults=faults, night=night))
    assert game.verdict["status"] == "failed"


# Selection


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
def test_only_the_reader_of_an_edited_file_runs(play):
    needs = {"test_1:v0": ["old", "newer"]}
    selecting = Scenario(TWO_FILES, workers=0, has_timings=True, world="data", selects=True)
    game = play(replace(selecting, needs=needs))
    assert logged(game, "call", "target") == ["test_1:v0"]
    assert game.is_green
