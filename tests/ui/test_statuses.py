import turnlog
from turnlog.ui import http_error, http_status


def test_only_a_service_that_is_set_up_wrongly_answers_500():
    kinds = turnlog.TurnlogError.__subclasses__()
    unexpected = {kind for kind in kinds if kind.sqlstates and http_status(kind()) == 500}
    assert unexpected == {turnlog.SchemaError, turnlog.PermissionDenied}


def test_the_user_is_told_turnlogs_own_words_only_about_their_input():
    told = {k for k in turnlog.TurnlogError.__subclasses__() if "/run" in http_error(k("/run"))[0]}
    assert told == {turnlog.InvalidInput, turnlog.TooLarge}
