"""Calling an entry point that must stop."""

import pytest


def refused(capsys, call, *options, code=2, **named):
    with pytest.raises(SystemExit) as stopped:
        call(*options, **named)
    assert stopped.value.code == code
    return capsys.readouterr().err
