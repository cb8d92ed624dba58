"""The hyperparameter search, on synthetic loss surfaces."""

import math

import pytest

from tailwise.study.search import compute_arm_states, create_arms
from tailwise.study.spec import MethodConfig, TaskConfig


def run_search(compute_loss, method="plain", **keys):
    keys = {"alphas": [2, 4, 8], "learning_rates": [0.01, 0.02, 0.04]} | keys
    task = TaskConfig(name="task", path="", methods=[MethodConfig(name=method, method=method)], **keys)
    states = compute_arm_states(task, create_arms(task, 0.1), lambda run: compute_loss(run.point))
    return {state.arm.kind: state for state in states}


def create_surface(alpha, learning_rate):
    return lambda point: math.log(point.alpha / alpha) ** 2 + math.log(point.learning_rate / learning_rate) ** 2


@pytest.mark.parametrize(("alpha", "learning_rate"), [(4, 0.02), (32, 0.32), (16, 0.00125), (2, 0.04)])
def test_grids_widen_until_they_bracket_the_optimum(alpha, learning_rate):
    states = run_search(create_surface(alpha, learning_rate), same_rate_control=True)
    best_points = {kind: state.selected_runs[0].point[:2] for kind, state in states.items()}
    assert best_points == {
        "tuned": (1, learning_rate),
        "alpha": (alpha, learning_rate),
        "same rate": (1, learning_rate),
    }
    for state in (states["tuned"], states["alpha"]):
        rates = [trial.point.learning_rate for trial in state.trials]
        assert state.is_bracketed and min(rates) < learning_rate < max(rates)
        assert [run.seed for run in state.selected_runs] == [0, 1, 2]
    assert min(trial.point.alpha for trial in states["alpha"].trials) > 1


@pytest.mark.parametrize(("max_widening", "last_rate"), [(0, 0.04), (2, 0.16)])
def test_an_optimum_beyond_max_widening_is_marked(max_widening, last_rate):
    state = run_search(create_surface(1, 100), max_widening=max_widening)["tuned"]
    assert not state.is_bracketed and state.selected_runs[0].point.learning_rate == last_rate


def test_the_search_lowers_the_rate_when_every_trial_diverges():
    state = run_search(lambda point: math.inf if point.learning_rate > 0.003 else -point.learning_rate)["tuned"]
    assert state.is_bracketed and state.selected_runs[0].point.learning_rate == 0.0025


def test_ldam_searches_its_scale_in_both_directions():
    states = run_search(create_surface(7.4, 0.02), "ldam")
    assert states["tuned"].selected_runs[0].point.alpha == 30
    assert states["alpha"].is_bracketed and states["alpha"].selected_runs[0].point.alpha == pytest.approx(7.4, abs=0.1)


def test_seeds_wait_for_the_trials_and_single_values_stay_fixed():
    assert not any(state.selected_runs for state in run_search(lambda point: None, same_rate_control=True).values())
    states = run_search(create_surface(8, 1), alphas=[2], learning_rates=[0.01])
    assert [len(state.trials) for state in states.values()] == [1, 1]
