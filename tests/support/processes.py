"""Finds processes, any of which may end while it is looked at."""

import contextlib

import psutil


def children_running(parent, module):
    found = []
    for child in parent.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if module in child.cmdline():
                found.append(child)
    return found
