"""Names that people bring from Orbax and Flax, each with what does its work here.

The tables of docs/from-orbax.md say the same, for people who have not made the slip yet.
"""

from collections.abc import Mapping


def _table(advice: Mapping[str, str]) -> dict[str, str]:
    """Return advice by single names. A key of `advice` may be several, with spaces between."""
    return {name: text for names, text in advice.items() for name in names.split()}


_A_RUN = (
    "Numbered checkpoints are a Run's: with jaxckpt.Run(folder, keep_last=3) as run: "
    "run.save(step, state)."
)
_NO_WRAPPER = "Pass the pytree itself, with no wrapper. A dict takes the place of a Composite."

_NAMES_FOR_TREE = "args item items target state tree template abstract_state pytree abstract_pytree"
_NAMES_FOR_FOLDER = "directory ckpt_dir folder"

_OF_READING = _table(
    {
        "restore_args restore_kwargs sharding shardings mesh device map_location": (
            "Say where the arrays go with to=, or by the shardings of the template."
        ),
        _NAMES_FOR_TREE: f"The template goes by position. {_NO_WRAPPER}",
        "partial_restore strict": (
            "Name the leaves that the checkpoint may lack with allow_missing=, and the saved ones "
            "that are not to be read with allow_extra=."
        ),
    }
)
_OF_SAVE = _table(
    {
        "step prefix keep max_to_keep keep_last keep_every_n_steps metrics": _A_RUN,
        _NAMES_FOR_TREE: f"The order is save(state, path). {_NO_WRAPPER}",
        _NAMES_FOR_FOLDER: "The order is save(state, path).",
        "custom_metadata": "Use metadata=.",
        "force": "To replace a checkpoint, use overwrite=True.",
        "save_args": "To store floating leaves in another type, use dtype=.",
    }
)

_KEYWORDS: dict[str, dict[str, str]] = {
    "save": _OF_SAVE,
    "save_async": _OF_SAVE,
    "inspect": {"step": "To look at one step of a run, give jaxckpt.Run(folder).path(step)."},
    "verify": {"step": "To check one step of a run, give jaxckpt.Run(folder).path(step)."},
    "convert": {"step": "To take one step of a run, give jaxckpt.Run(folder).path(step) as src."},
    "restore": _OF_READING
    | _table(
        {
            _NAMES_FOR_TREE: f"The template is like=. {_NO_WRAPPER}",
            _NAMES_FOR_FOLDER: "The order is restore(path, like).",
            "step": (
                "To read one step of a run, call "
                "jaxckpt.restore(jaxckpt.Run(folder).path(step), like)."
            ),
            "transforms": "Use rename= to move leaves, and mapping= to rearrange arrays.",
            "prefix": "Leave it out: the steps of a folder are found by their numbers.",
        }
    ),
    "Run.resume": _OF_READING
    | _table(
        {
            "step": (
                "resume takes the newest sound step. To read another, call "
                "jaxckpt.restore(run.path(step), state). To go on from it, and lose the later "
                "steps, call run.rewind(step) first."
            ),
            "at rename select mapping transforms": (
                "It would apply again at every restart. Call "
                "jaxckpt.restore(run.path(run.latest), state, ...) once in place of resume."
            ),
        }
    ),
    "Run.save": _table(
        {
            _NAMES_FOR_TREE: f"The order is run.save(step, state). {_NO_WRAPPER}",
            "custom_metadata": "Use metadata=.",
            "overwrite": "Saving the newest step again replaces it. force=True makes a step due.",
            "keep max_to_keep keep_last": "Give the run its rule: Run(folder, keep_last=3).",
        }
    ),
    "Run": _table(
        {
            "options": (
                "A run takes its options itself: every= for save_interval_steps, keep_last= for "
                "max_to_keep, keep_every= for keep_period, and keep_best= for best_fn."
            ),
            "max_to_keep keep": (
                'Use keep_last=. To keep the best steps by a metric, use keep_best=("loss", '
                '"min", 3).'
            ),
            "save_interval_steps": "Use every=.",
            "keep_period keep_every_n_steps": "Use keep_every=.",
            "keep_time_interval": "Use keep_every= with a timedelta.",
            "best_fn best_mode": (
                'Name a metric that you pass to run.save, as in keep_best=("loss", "min").'
            ),
            "keep_checkpoints_without_metrics": (
                "Leave it out. Under keep_best, a step stays until two later ones have a score."
            ),
            "preservation_policy": "Combine keep_last=, keep_every= and keep_best=.",
            "save_on_steps should_save_fn save_decision_policy": (
                "Decide in your loop, and call run.save(step, state, force=True)."
            ),
            "step_prefix step_format_fixed_length step_name_format prefix": (
                "Leave it out. Step 100 is saved as 100, and Orbax's other names are read."
            ),
            "create read_only": "Leave it out. Only a save makes or changes the folder.",
            "cleanup_tmp_directories enable_background_delete single_host_load_and_broadcast": (
                "Leave it out, since a run does this by itself."
            ),
            "enable_async_checkpointing": (
                "A run always saves in the background. To wait for a save, call run.wait()."
            ),
            "async_options": "Use on_save=, which is called for each step that is durable.",
            "checkpointers item_names item_handlers handler_registry": (
                "A run needs no handlers. Save a dict with a key for each item."
            ),
        }
    ),
}
"""By the name of a call, the advice for each keyword that it does not take."""

RUN_ATTRIBUTES = _table(
    {
        "latest_step": "Use run.latest, without parentheses.",
        "best_step": "Use run.best, without parentheses.",
        "all_steps": "Use run.steps, without parentheses.",
        "restore load": (
            "To go on from the newest step, write state, start = run.resume(state). To read any "
            "step, call jaxckpt.restore(run.path(step), like)."
        ),
        "should_save": "Use run.due(step).",
        "save_async": "Use run.save(step, state), which saves in the background.",
        "wait_until_finished check_for_errors close": (
            "Use run.wait(), or put the run in a with block."
        ),
        "is_saving_in_progress": "run.wait() returns once no save is in progress.",
        "cancel": "A save cannot be cancelled. To delete its step, call run.delete(step).",
        "directory": "run.path(step) is a step's folder. jaxckpt.restore takes the run itself.",
        "metrics": "Use run.history, which has each metric's steps and values.",
        "item_metadata": "Use jaxckpt.inspect(run.path(step)).tree.",
        "reload": "None is needed: a run's attributes always look at the folder.",
        "reached_preemption": (
            "None is needed: in a with block, run.save stores its step after SIGTERM, and exits."
        ),
    }
)
"""The advice for each attribute that a `Run` lacks."""

PACKAGE_ATTRIBUTES = _table(
    {
        "CheckpointManager CheckpointManagerOptions": _A_RUN,
        "Checkpointer StandardCheckpointer PyTreeCheckpointer": (
            "Call jaxckpt.save(state, path) and jaxckpt.restore(path, like)."
        ),
        "AsyncCheckpointer": "Call jaxckpt.save_async(state, path).",
        "args": f"{_NO_WRAPPER} For Orbax's own manager, see jaxckpt.orbax.",
        "load load_pytree load_checkpoint restore_checkpoint": "Use jaxckpt.restore(path, like).",
        "dump save_pytree save_checkpoint": f"Use jaxckpt.save(state, path). {_A_RUN}",
        "latest_step latest_checkpoint": "Use jaxckpt.Run(folder).latest.",
        "checkpoints_iterator": "Use jaxckpt.Run(folder).follow().",
    }
)
"""The advice for each name that the package lacks."""


def for_keyword(call: str, keyword: str) -> str | None:
    """Return the advice for a keyword that a call, such as `Run.save`, does not take."""
    if call == "defer" and keyword not in ("shape", "dtype"):
        return "It passes no keywords on. Bind them to the function, with functools.partial."
    if call == "defer":
        return "Give the result's shape and dtype as like=, in a jax.ShapeDtypeStruct."
    return _KEYWORDS.get(call, {}).get(keyword)


def for_wrapper(value: object) -> str | None:
    """Return advice if a value is one of Orbax's `args`. This does not import Orbax."""
    if any(base.__name__ == "CheckpointArgs" for base in type(value).__mro__):
        return f"{type(value).__name__} is for Orbax's manager. {_NO_WRAPPER}"
    return None
