"""The parts of the benchmark, by the names that select them."""

from tests.bench.sections import (
<<<<<<< HEAD
=======
    chat,
>>>>>>> 4723166 (Check versions, delete, annotations and search in the state machine, and time search and the task list)
    clients,
    interfaces,
    linear,
    live,
<<<<<<< HEAD
    past,
=======
>>>>>>> 4723166 (Check versions, delete, annotations and search in the state machine, and time search and the task list)
    rivals,
    scaling,
    shapes,
    steps,
)

SECTIONS = {
    "turn": rivals.turn,
    "held-short": rivals.held_short,
    "held": rivals.held,
    "context": rivals.context,
    "append": rivals.append,
    "response": steps.whole_response,
    "step": steps.long_turn,
    "budget": steps.under_a_budget,
    "past": past.run,
    "large": steps.large_results,
    "disk": rivals.disk,
    "clients": clients.run,
    "scaling": scaling.run,
    "search": chat.search,
    "tasks": chat.task_list,
    "linear": linear.run,
    "interfaces": interfaces.run,
    "command": interfaces.command,
    "recorded": interfaces.on_recorded,
    "formats": shapes.formats,
    "translated": shapes.translated,
    "citus": shapes.on_citus,
    "streamed": shapes.streamed,
    "followers": live.followers,
    "follower-bytes": live.follower_bytes,
    "cancelled": live.cancelled,
}
