"""In whatever order things reach the node, a stop is final; and every rule is needed for that."""

import pytest
from support.orders import Orders

from praxis_ros.control import Cause, Controller, Phase, stop_history
from praxis_ros.control.episode import Episode
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.control.lease import Lease
from praxis_ros.control.requests import RequestQueue
from praxis_ros.control.stop_history import REORDER_WINDOW, Receipt, StopHistory
from praxis_ros.inputs.stops import StopTopics

RUNS, QUICK_RUNS = 3000, 100
HAND_BACK, HOME = Controller.request_hand_back, Controller.request_home
STOP, PUT = Controller.stop, RequestQueue.put
RECEIVE, FOLLOW = StopTopics.receive, StopTopics.follow


@pytest.mark.parametrize("runs", [QUICK_RUNS, pytest.param(RUNS, marks=pytest.mark.slow)])
def test_no_order_of_events_undoes_a_stop(runs):
    causes, commands, home_commands, resumptions = set(), 0, 0, 0
    for seed in range(runs):
        run = Orders(seed)
        assert run.play() is None, f"seed {seed}"
        causes |= run.causes
        commands += run.commands
        home_commands += run.home_commands
        resumptions += run.resumptions
    assert causes >= {
        *(Cause.REQUESTED, Cause.STOP_TOPIC, Cause.CLOCK_JUMP, Cause.STALE_INPUT),
        *(Cause.WORKSPACE, Cause.OTHER_COMMANDER, Cause.CANCELLED, Cause.TIME_LIMIT),
        Cause.JUDGED,
    }
    assert commands > 5 * runs and resumptions > runs / 50 and home_commands > runs / 4


def stop_only_if_running(controller, *reason):
    if controller.phase is not Phase.STOPPED:
        STOP(controller, *reason)


def stops_are_only_queued(queue, request, receipt, reply):
    PUT(queue, request._replace(kind="wait") if request.kind == "stop" else request, receipt, reply)


def any_false_releases(stops, name, message, now):
    return RECEIVE(stops, name, message._replace(has_gone=lambda _: True), now)


def any_hand_back_counts(controller, receipt, now):
    return HAND_BACK(controller, Receipt(receipt.taken + REORDER_WINDOW), now)


def hand_back_starts(controller):
    controller.taken_over = False
    controller.start()


def any_home_counts(controller, receipt, now):
    HOME(controller, Receipt(receipt.taken + REORDER_WINDOW), now)


def configure_forgets(stops, guard, resolve):
    stops.topics = {}
    FOLLOW(stops, guard, resolve)


@pytest.mark.parametrize(
    ("owner", "rule", "without", "violation"),
    [
        (StopHistory, "stop_after", lambda *_: None, "no later start"),
        (stop_history, "REORDER_WINDOW", 0, "no later start"),
        (Controller, "position_blockers", lambda *_: [], "outside the workspace"),
        (Controller, "stop", stop_only_if_running, "no later start"),
        (Controller, "_vetoes", lambda *_: [], "another commander"),
        (RequestQueue, "put", stops_are_only_queued, "no later start"),
        (InputGuard, "stop_topic", lambda *_: None, "holds true"),
        (StopTopics, "receive", any_false_releases, "holds true"),
        (StopTopics, "follow", configure_forgets, "holds true"),
        (Controller, "take_over", lambda *_: None, "a person has the arm"),
        (Controller, "request_hand_back", any_hand_back_counts, "a person has the arm"),
        (Controller, "hand_back", hand_back_starts, "no later start"),
        (Controller, "request_home", any_home_counts, "no later start"),
        (Episode, "_time_is_up", lambda *_: None, "a goal's time"),
        (StopTopics, "silence", lambda *_: None, "heartbeat"),
        (Lease, "watch", lambda *_: None, "a silent client"),
        (Lease, "require_free", lambda *_: None, "during a lease"),
    ],
)
def test_the_same_runs_fail_with_any_one_rule_off(monkeypatch, owner, rule, without, violation):
    monkeypatch.setattr(owner, rule, without)
    assert any(violation in (Orders(seed).play() or "") for seed in range(RUNS))
