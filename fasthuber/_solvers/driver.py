"""The one loop of every estimator: step, update the scale, record, stop."""

from .history import History
from .methods.newton import measure
from .stopping import Best, Status
from .task import Outcome, Start, Task

_NEAR = 1e-3  # an excess above which a point's inliers are still a poor guide to the optimum's


def minimise(task: Task, start: Start, history: History) -> Outcome:
    problem, rule, settings, stopping = task.problem, task.rule, task.settings, task.stopping
    step, search, solver, successors, reading = start
    best = Best(step.point.theta, search.delta, passes=problem.passes)
    while True:
        status = stopping.assess(step, reading)
        if solver and status.settled and status.estimate <= settings.tol < status.excess:
            step = solver.certify(step, task.request(search.delta, status))
            status = stopping.assess(step, status.reading)
        history.add(status, status.done)
        if status.done:
            break

        best, left = best.after(status, problem.passes), settings.max_iter - history.iterations
        stalled = step.stalled or not solver or problem.passes > best.passes + solver.patience
        if left <= 0 or (stalled and not successors):
            status = _measured(task, best, status)
            history.add(status, True)
            break

        if solver and not stalled:
            if (reading is None and status.reading.mismatch > stopping.rtol / 2) or step.forecast:
                search = rule.advance(problem, search, step, status.reading)
            step = solver.step(task.request(search.delta, status, left))
        else:
            solver, successors = successors[0](problem, settings), successors[1:]
            search, best = search.restarted(best.delta), best._replace(passes=problem.passes)
            request = task.request(search.delta, status)
            step = solver.start(best.theta, request, best.distance <= _NEAR)
        reading = None

    name = solver.name if solver else "newton"
    end = Start(step, search, solver, successors)
    return Outcome(status, name, history.iterations, history.records, end)


def _measured(task: Task, best: Best, last: Status) -> Status:
    """The best point of a fit that ran out, with as tight a bound as can be had."""
    request = task.request(best.delta, last)
    return task.stopping.assess(measure(task.problem, best.theta, request, thorough=True))
