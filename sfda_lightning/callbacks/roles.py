"""Which callback plays each role in a fit."""

from collections.abc import Iterable

from lightning import LightningModule, Trainer

from sfda_lightning.callbacks.state import State


def _by_role(states: Iterable[State], owner: str) -> dict[str, State]:
    found: dict[str, State] = {}
    for state in states:
        if found.setdefault(state.role, state) is not state:
            raise ValueError(
                f"{owner} has two callbacks in the role {state.role!r}. Remove one, or give it another `role`."
            )
    return found


def cast(module: LightningModule, trainer: Trainer | None) -> list[State]:
    """The module's `State` attributes, each replaced by the user's callback of its role, then the user's others.

    They are all taken off the Trainer, where Lightning would keep an earlier method's and match the rest by class.
    Those that read the target sit out a module that has no pass over it, and come back for the next.
    """
    notes = {} if trainer is None else vars(trainer)
    attached = notes.get("callbacks", [])
    brought, waiting = notes.get("sfda_cast", ([], []))
    users = _by_role([c for c in waiting + attached if isinstance(c, State) and c not in brought], "The Trainer")
    attached[:] = [callback for callback in attached if not isinstance(callback, State)]

    own = {name: value for name, value in vars(module).items() if isinstance(value, State)}
    states = _by_role(own.values(), type(module).__name__) | users
    for name, state in own.items():
        setattr(module, name, states[state.role])
    waiting = [state for state in users.values() if state.reads_target and "target_pass" not in states]
    notes["sfda_cast"] = [state for state in states.values() if state.role not in users], waiting
    return sorted((state for state in states.values() if state not in waiting), key=lambda state: state.order)
