"""Targets that are not what the papers assume, cut from a domain's images."""

import random
from collections import defaultdict

CUTS = ("whole target", "long tail", "third of classes", "two classes", "one class", "60 images")


def cut(files, name, task, most, draw=0, known=()):
    """The files of one cut, which depend on the task's name and the number of the draw alone.

    In the cut "fifth unknown", a fifth of the images are of classes that are not `known`.
    """
    chance = random.Random(f"{task} {draw}" if draw else task)
    files = chance.sample(files, min(len(files), most))
    by_class = defaultdict(list)
    for file in files:
        by_class[file.parent.name].append(file)
    groups = chance.sample(list(by_class.values()), len(by_class))
    if name == "long tail":
        groups.sort(key=len, reverse=True)
        head = len(groups[0])
        groups = [group[: max(1, round(head * 20 ** (-rank / (len(groups) - 1))))] for rank, group in enumerate(groups)]
    elif name == "fifth unknown":
        ours = [file for file in files if file.parent.name in known]
        groups = [ours, [file for file in files if file.parent.name not in known][: len(ours) // 4]]
    elif name == "nothing unknown":
        groups = [group for group in groups if group[0].parent.name in known]
    elif name == "60 images":
        groups = [files[:60]]
    elif name == "one class":
        groups = [group for group in groups if len(group) > 1]  # a fit needs two images
    kept = {"third of classes": max(2, len(groups) // 3), "two classes": 2, "one class": 1}.get(name)
    return [file for group in groups[:kept] for file in group]
