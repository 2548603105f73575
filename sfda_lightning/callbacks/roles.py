"""Which callback plays each role in a fit."""

from lightning import LightningModule, Trainer

from sfda_lightning.callbacks.state import State


def _by_role(states: list[State], owner: str) -> dict[str, State]:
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
    """
    attached = [] if trainer is None else trainer.callbacks  # type: ignore[attr-defined]
    users = _by_role([c for c in attached if isinstance(c, State) and not c.brought_by_method], "The Trainer")
    attached[:] = [callback for callback in attached if not isinstance(callback, State)]

    own = {name: value for name, value in vars(module).items() if isinstance(value, State)}
    for name, state in own.items():
        if state.role in users:
            setattr(module, name, users[state.role])
        else:
            state.brought_by_method = True
    states = _by_role(list(own.values()), type(module).__name__) | users
    return sorted(states.values(), key=lambda state: state.order)
