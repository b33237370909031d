"""The trainer, the evaluator and the reader of test_kills.py. They log, and judge nothing.

Each save has weights of its own: one number, which fills its arrays and decides its score.
"""

import contextlib
import itertools
import logging
import random
import time
import traceback
import warnings
from collections import deque
from functools import partial

import numpy as np

from jaxckpt import MismatchError, NotFoundError, ReplacedError, Run, restore, verify
from jaxckpt.stores import names

MIXED = -1
"""Stands for the weights of a state whose arrays are not those of one save."""

_FROZEN = np.arange(20_000)
_TWO_DAYS = 2 * 24 * 3600


def state_of(weights):
    params = {"trained": np.full(2_000, weights), "frozen": _FROZEN}
    return {"params": params, "moments": np.full(2_000, weights)}


def score_of(step, weights):
    """Scores rise with noise, so that the best step often changes and seldom is the newest."""
    return step + random.Random(weights).gauss(0, 20)


def _described(state):
    trained, moments = state["params"]["trained"], state.get("moments")
    weights, is_trimmed = int(trained[0]), moments is None or not moments.any()
    is_whole = (trained == weights).all() and np.array_equal(state["params"]["frozen"], _FROZEN)
    if not is_whole or not (is_trimmed or (moments == weights).all()):
        weights = MIXED
    return {"weights": weights, "is_trimmed": is_trimmed}


def _resume(run):
    state, start = run.resume(state_of(0), allow_missing="moments")
    return {"step": start - 1, **_described(state)} if start else None


def _restore(path):
    return _described(restore(path))


def _history(run):
    curves = run.history
    return {
        name: list(zip(curve["step"].tolist(), curve["value"].tolist(), strict=True))
        for name, curve in curves.items()
    }


class Trainer:
    """Saves steps with gaps. Now and then it saves one again with other weights, or rewinds."""

    def __init__(self, folder, log, life, options):
        self._log, self._unannounced = log, deque()
        self._weights = itertools.count(life * 100_000)
        self._run = Run(folder, on_save=self._announce, **options)

    def train(self, rng):
        run, step = self._run, self._resume()
        pause, stride = rng.choice([0, 0.02, 0.1]), rng.choice([1, 1, 4])
        while True:
            step += rng.randint(1, stride)
            if not run.due(step):
                continue
            self._save(step)
            time.sleep(rng.uniform(0, pause))
            if rng.random() < 0.15:
                self._save(step)
            if rng.random() < 0.3:
                self._log.call("wait", run.wait)
            if rng.random() < 0.04:
                step = self._rewind(rng)

    def save_once(self):
        self._save(self._resume() + 1)
        self._log.call("wait", self._run.wait)

    def _resume(self):
        resumed = self._log.call("resume", partial(_resume, self._run))
        return resumed["step"] if resumed else -1

    def _save(self, step):
        weights = next(self._weights)
        self._unannounced.append(weights)
        state, metrics = state_of(weights), {"weights": weights}
        save = partial(self._run.save, step, state, metrics=metrics, force=True)
        self._log.call("save", save, step=step, weights=weights)

    def _announce(self, saved):
        weights = self._unannounced.popleft()
        self._log.note("announced", step=saved.step, weights=weights, deleted=saved.deleted)

    def _rewind(self, rng):
        self._log.call("wait", self._run.wait)
        step = rng.choice(self._log.call("steps", lambda: self._run.steps)[-3:])
        with contextlib.suppress(MismatchError):  # The evaluator may have trimmed that step.
            self._log.call("rewind", partial(self._run.rewind, step), step=step)
        return self._resume()


def train(folder, log, life, rng, options):
    Trainer(folder, log, life, options).train(rng)


def evaluate(folder, log, life, rng, options):
    """Score each step that has no score yet, slowly, and trim some."""
    run, pause = Run(folder), rng.choice([0, 0.05, 0.3])
    scores = dict(log.call("history", partial(_history, run)).get("score", []))
    steps = run.follow()
    while True:
        step = log.call("follow", partial(next, steps))
        load = partial(log.call, "load", partial(_restore, run.path(step)), step=step)
        with contextlib.suppress(NotFoundError):  # The trainer may rewind.
            weights = load()["weights"]
            score = score_of(step, weights)
            if scores.get(step) == score:
                continue
            time.sleep(rng.uniform(0, pause))
            report = partial(run.report, step, {"score": score})
            log.call("report", report, step=step, weights=weights, score=score)
            if rng.random() < 0.5:
                _trim(run, log, step)
            if rng.random() < 0.3:  # This is the step that the trainer may be saving again.
                _trim(run, log, log.call("latest", lambda: run.latest))
            load()


def _trim(run, log, step):
    with contextlib.suppress(ReplacedError, NotFoundError):
        log.call("trim", partial(run.trim, step, "params"), step=step)


def _questions(run, folder):
    return {
        "resume": partial(_resume, run),
        "restore": partial(_restore, folder),
        "latest": lambda: run.latest,
        "steps": lambda: run.steps,
        "best": lambda: run.best,
        "history": partial(_history, run),
        "verify": lambda: verify(folder).steps,
    }


def poll(folder, log, life, rng, options):
    """Ask at random, mostly of a `Run` that has been asked before."""
    run = Run(folder)
    while True:
        if rng.random() < 0.1:
            run = Run(folder)
        name, question = rng.choice(list(_questions(run, folder).items()))
        with contextlib.suppress(Exception):  # It is in the log.
            log.call(name, question)
        time.sleep(rng.uniform(0, 0.01))


def finish(folder, log, life, rng, options):
    """Save one more step in peace, and then read all that there is."""
    Trainer(folder, log, life, options).save_once()
    run = Run(folder)
    for name, question in _questions(run, folder).items():
        log.call(name, question)
    for step in run.steps:
        log.call("load", partial(_restore, run.path(step)), step=step)


def finish_days_later(*arguments):
    """What a process on another machine has left counts as in use for a day."""
    now = time.time
    time.time = lambda: now() + _TWO_DAYS
    finish(*arguments)


class _LoggedWarnings(logging.Handler):
    def __init__(self, log):
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record):
        self._log.note("warning", text=record.getMessage())


def main(program, folder, log, life, seed, options, machine, ready):
    """Run one of the programs above, in a process of its own."""
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *_: log.note("warning", text=str(message))
    logging.getLogger("jaxckpt").addHandler(_LoggedWarnings(log))
    if machine is not None:
        names.machine = lambda: machine
    log.note("started", options=options, machine=machine)
    ready.close()
    try:
        program(folder, log, life, random.Random(seed), options)
    except Exception:
        log.note("crashed", text=traceback.format_exc())
