import turnlog
from turnlog.ui import http_status


def test_only_a_service_that_is_set_up_wrongly_answers_500():
    kinds = turnlog.TurnlogError.__subclasses__()
    unexpected = {kind for kind in kinds if kind.sqlstates and http_status(kind()) == 500}
    assert unexpected == {turnlog.SchemaError, turnlog.PermissionDenied}
