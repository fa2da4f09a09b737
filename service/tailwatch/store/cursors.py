"""Pages, newest first. A cursor names the last item given, so rows that arrive meanwhile shift nothing."""

import base64
from datetime import datetime

from pydantic import AwareDatetime, TypeAdapter

from tailwatch_pipelines.errors import InputError

_POSITION = TypeAdapter(tuple[AwareDatetime, str])


def cursor_after(time: datetime, tiebreak: str) -> str:
    return base64.urlsafe_b64encode(_POSITION.dump_json((time, tiebreak))).decode().rstrip("=")


def position_of(cursor: str) -> tuple[datetime, str]:
    try:
        time, tiebreak = _POSITION.validate_json(base64.urlsafe_b64decode(cursor + "=="))
    except ValueError as error:
        raise InputError("`cursor` must be the `next` of an earlier page") from error
    return time, tiebreak
