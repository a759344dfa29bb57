"""The mark of a test whose behaviour the SQL does not have yet."""

import pytest

awaits_core = pytest.mark.xfail(reason="awaits the step core", strict=False)
