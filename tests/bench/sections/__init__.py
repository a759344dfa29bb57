"""The parts of the benchmark, by the names that select them."""

from tests.bench.sections import clients, interfaces, linear, rivals, scaling, shapes

SECTIONS = {
    "turn": rivals.turn,
    "held": rivals.held,
    "context": rivals.context,
    "append": rivals.append,
    "disk": rivals.disk,
    "clients": clients.run,
    "scaling": scaling.run,
    "linear": linear.run,
    "interfaces": interfaces.run,
    "command": interfaces.command,
    "recorded": interfaces.on_recorded,
    "formats": shapes.formats,
    "streamed": shapes.streamed,
}
