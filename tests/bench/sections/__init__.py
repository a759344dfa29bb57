"""The parts of the benchmark, by the names that select them."""

from tests.bench.sections import clients, interfaces, linear, live, rivals, scaling, shapes, steps

SECTIONS = {
    "turn": rivals.turn,
    "held-short": rivals.held_short,
    "held": rivals.held,
    "context": rivals.context,
    "append": rivals.append,
    "response": steps.whole_response,
    "step": steps.long_turn,
    "large": steps.large_results,
    "disk": rivals.disk,
    "clients": clients.run,
    "scaling": scaling.run,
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
