"""A task, and the ways to name one."""

import itertools
import re
from typing import NamedTuple

from sfda_lightning.recipes.checks import nearest


class Task(NamedTuple):
    sources: tuple[str, ...]
    target: str
    tree: str | None = None


def all_tasks(domains: dict[str, str], pooled: bool, tree: str | None = None) -> dict[str, Task]:
    """Every ordered pair of `domains`, or all the others to each one, by their short names."""
    if len(domains) < 2:
        raise ValueError('A recipe needs two or more `domains`, or a base such as `extends = "office31"`.')
    if pooled:
        return {f"→{t}": Task(tuple(domains[s] for s in domains if s != t), domains[t], tree) for t in domains}
    return {f"{s}→{t}": Task((domains[s],), domains[t], tree) for s, t in itertools.permutations(domains, 2)}


def named(name: str, tasks: dict[str, Task], short_names: dict[str, str]) -> list[str]:
    """The tasks that "source:target" names, or else those that end in the domain `name`. "tree/" may come first."""
    spellings = {domain: domain for task in tasks.values() for domain in (*task.sources, task.target)} | short_names

    def domain(text: str) -> str | None:
        alike = {domain for spelling, domain in spellings.items() if _plain(spelling) == _plain(text)}
        return spellings.get(text) or (alike.pop() if len(alike) == 1 and _plain(text) else None)

    def fits(task: Task, separator: str) -> bool:
        text = name.removeprefix(f"{task.tree}/")
        splits = [(text[: at.start()], text[at.end() :]) for at in re.finditer(separator, text)]  # a name may hold ":"
        return any(
            not before or set(task.sources) in ({domain(before)}, set(map(domain, before.split("+"))))
            for before, after in splits
            if domain(after) == task.target
        )

    for separator in ("→|->|:", "^"):
        if found := [key for key, task in tasks.items() if fits(task, separator)]:
            return found
    listed = [key.replace("→", ":") for key in tasks]
    in_full = [spelling for it in tasks.values() for spelling in (f"{'+'.join(it.sources)}:{it.target}", it.target)]
    raise ValueError(f"The recipe has no task {name!r}. It has {', '.join(listed)}.{nearest(name, listed + in_full)}")


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
