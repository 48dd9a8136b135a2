"""Bringing a store's record of its conversations into line with its trie.

This upgrades a store of version 1 or 2, which recorded none. In a later store it mends what killed processes and lost
records have left wrong. It can be stopped at any point and run again, by several processes at once.
"""

import functools

from kvdelta.store.entry import Entry
from kvdelta.store.index import catalogue, directory
from kvdelta.store.index.directory import Place
from kvdelta.store.index.survey import Survey
from kvdelta.store.index.trie import Trie
from kvdelta.store.maintenance import pins


def reconcile(trie: Trie, survey: Survey) -> None:
    """Correct the entries, the directory, the list of roots and the count of pinned bytes, and update `survey`."""
    wanted = [(entry, _as_surveyed(survey, entry)) for entry in survey.reachable]
    calls = [functools.partial(_correct, trie, entry, right) for entry, right in wanted if entry != right]
    for corrected in filter(None, trie.backend.together(calls)):
        survey.replace(corrected)
    _correct_directory(trie, survey)
    catalogue.note_roots(trie.backend, {top.parent_id for top in survey.tops})
    pins.recount(trie.backend, survey)


def _as_surveyed(survey: Survey, entry: Entry) -> Entry:
    """Return an entry with the parent, marks, children and dependants that the survey found for it."""
    parent = survey.parent(entry)
    return entry._replace(
        parent_key=parent.key if parent else "",
        marks=tuple(survey.marks_in(entry)),
        children=tuple(sorted(child.fork for child in survey.children[entry.id])),
        dependants=tuple(sorted(survey.entries[id_].key for id_ in survey.dependants.get(entry.id, ()))),
    )


def _correct(trie: Trie, entry: Entry, right: Entry) -> Entry | None:
    """Change an entry to what the survey says that it should be, unless somebody else is changing it."""
    if entry.children is None:
        fields = {name: getattr(right, name) for name in ("parent_key", "marks", "children", "dependants")}
        return trie.change(entry.key, entry.id, lambda e: e._replace(**fields) if e.children is None else e)
    if entry.is_being_written(trie.clock()):
        return None
    # A scan can miss what is written while it runs, so nothing is struck from a list without a second look.
    unseen_children = set(entry.children).difference(right.children or ())
    unseen_dependants = set(entry.dependants).difference(right.dependants)
    if any(trie.find_child(entry, fork) for fork in unseen_children) or any(
        trie.find_dependant(entry, key) for key in unseen_dependants
    ):
        return None
    return trie.change(entry.key, entry.id, lambda current: right if current == entry else current)


def _correct_directory(trie: Trie, survey: Survey) -> None:
    wanted = {
        Place(mark.id, top.parent_id, entry.key)
        for top in survey.tops
        for entry in survey.below([top])
        for mark in survey.entries[entry.id].marks
        if not mark.is_transient
    }
    listed = directory.every(trie.backend)

    def correct(place: Place) -> None:
        if place in wanted:
            directory.update(trie.backend, place.id, [place])
        elif not (entry := trie.find(place.key)) or all(mark.id != place.id for mark in entry.marks):
            directory.update(trie.backend, place.id, removed_keys=[place.key])

    trie.backend.together([functools.partial(correct, place) for place in wanted ^ listed])
