"""What `ls` prints for a run."""

from datetime import datetime

from jaxckpt.cli.output import duration, number, say, say_json
from jaxckpt.cli.tables import Column, table
from jaxckpt.operations.inspecting import steps_of
from jaxckpt.stores import open_store
from jaxckpt.training.history import SavedStep, read_steps
from jaxckpt.tree.display import count, printable, size


def saved_steps(path: str) -> list[SavedStep]:
    """Return a run's steps. Anything else has none."""
    return read_steps(path) if steps_of(open_store(path)) else []


def show(path: str, *, json: bool) -> bool:
    """Print a run's steps and metrics, and tell whether it is a run."""
    if not (steps := saved_steps(path)):
        return False
    unreadable = sorted(set(steps_of(open_store(path))) - {one.step for one in steps})
    if json:
        fields = ("step", "time", "nbytes", "metrics")
        listed = [{field: getattr(one, field) for field in fields} for one in steps]
        say_json({"format": "run", "steps": listed, "unreadable": unreadable})
        return True
    times = [datetime.fromtimestamp(one.time).strftime("%Y-%m-%d %H:%M:%S") for one in steps]
    sizes = Column("size", [size(one.nbytes) for one in steps], right=True)
    metrics = [
        [Column(name, [number(one.metrics.get(name)) for one in steps], right=True)]
        for name in dict.fromkeys(name for one in steps for name in one.metrics)
    ]
    numbers = Column("step", [str(one.step) for one in steps], right=True)
    span = f" over {duration(abs(steps[-1].time - steps[0].time))}" * (len(steps) > 1)
    say(
        table(numbers, [Column("saved", times), sizes], *metrics),
        "",
        f"run: {count(len(steps), 'step')}{span}, {size(sum(one.nbytes for one in steps))}",
        *(f"Step {step} cannot be read. jaxckpt verify says why." for step in unreadable),
        f"For the newest step's leaves: jaxckpt ls {printable(path.rstrip('/'))}/{steps[-1].step}",
    )
    return True
