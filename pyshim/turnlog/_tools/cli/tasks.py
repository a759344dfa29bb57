"""Which tasks a command works on. A mistyped id is an error, never an empty or clean result."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from turnlog import NotFound, Store
from turnlog._tools.cli.terminal import counted, progress

_PAGE = 1000


def _is_own(store: Store, task_id: str) -> bool:
    return bool(store.events(task_id, max_rows=1))


def require_own(store: Store, task_id: str) -> None:
    """Raise unless the store's tenant has the task."""
    if not _is_own(store, task_id):
        whose = f"tenant {store.tenant}" if store.tenant else "the default tenant"
        raise NotFound(f"there is no task {task_id} in {whose}")


def _ids_after(store: Store, after: str) -> Iterator[str]:
    while page := store.task_ids(after, max_rows=_PAGE):
        yield from page
        after = page[-1]


def require_task(store: Store, task_id: str) -> None:
    """For an administrator: raise unless any tenant, or the one that was named, has the task."""
    if store.tenant is not None:
        require_own(store, task_id)
    # Ids are listed in the order of their code points, so it follows closely on its own prefix.
    elif task_id not in takewhile(lambda found: found <= task_id, _ids_after(store, task_id[:-1])):
        raise NotFound(f"there is no task {task_id}")


def each_task(store: Store, named: Sequence[str], action: str) -> Iterator[str]:
    """Yield the named tasks, or else all that an administrator has chosen, showing progress."""
    for task_id in named:
        require_task(store, task_id)
    with progress(action, len(named) or None) as show:
        for done, task_id in enumerate(named or _ids_after(store, "")):
            show(done, counted(done, "task"))
            if named or store.tenant is None or _is_own(store, task_id):
                yield task_id
