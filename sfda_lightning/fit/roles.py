"""Which callback plays each role in a fit, and in which order they run."""

from collections.abc import Iterable

from lightning import LightningModule, Trainer

from sfda_lightning import internals
from sfda_lightning.fit.state import State

# The user's labels, the guide, the census and the labeller describe the target, so each comes before its readers.
FIRST = ("memory", "given", "guide", "evaluation", "target_pass", "census", "statistics", "labels", "threshold")
LAST = ("collapse_guard", "history", "report")  # these see what all the others have done


def _by_role(states: Iterable[State], owner: str) -> dict[str, State]:
    found: dict[str, State] = {}
    for state in states:
        if found.setdefault(state.role, state) is not state:
            raise ValueError(
                f"{owner} has two callbacks in the role {state.role!r}. Remove one, or give it another `role`."
            )
    return found


def cast(module: LightningModule, trainer: Trainer | None) -> dict[str, State]:
    """The module's `State` attributes and the user's callbacks, by role and in order. The user's win.

    All of them are first taken off the Trainer, where Lightning would keep an earlier module's.
    A source model has no pass over the target, so the user's readers wait on the Trainer for the next method.
    """
    notes, attached = ({}, []) if trainer is None else (vars(trainer), internals.callbacks(trainer))
    brought, waiting = notes.get("sfda_cast", ([], []))
    users = _by_role([c for c in waiting + attached if isinstance(c, State) and c not in brought], "The Trainer")
    attached[:] = [callback for callback in attached if not isinstance(callback, State)]

    own = {name: value for name, value in vars(module).items() if isinstance(value, State)}
    states = _by_role(own.values(), type(module).__name__) | users
    for name, state in own.items():
        setattr(module, name, states[state.role])
    waiting = [state for state in users.values() if state.reads_target and "target_pass" not in states]
    notes["sfda_cast"] = [state for state in states.values() if state.role not in users], waiting
    order = [*FIRST, *(role for role in states if role not in FIRST + LAST), *LAST]
    return {role: states[role] for role in order if role in states and states[role] not in waiting}
