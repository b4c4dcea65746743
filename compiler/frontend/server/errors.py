"""Errors as OpenAI's API gives them: an HTTP status, and a JSON body."""

import sys
import traceback
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from compiler.errors import Error, NumericalError, PromptTooLong, RequestError
from compiler.quoting import visible


class ApiError(RequestError):
    def __init__(
        self,
        message: str,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status.is_server_error else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def reported(error: Exception) -> ApiError:
    """What the client is told. A failure that is not the request's fault also goes to standard error."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLong):
        return ApiError(str(error), code="context_length_exceeded")
    if isinstance(error, RequestError) and not isinstance(error, NumericalError):
        return ApiError(str(error))
    if isinstance(error, Error):
        print(f"error: {error}", file=sys.stderr, flush=True)
        return ApiError(str(error), HTTPStatus.INTERNAL_SERVER_ERROR)
    print(visible("".join(traceback.format_exception(error)), keep="\n"), file=sys.stderr, flush=True)
    message = f"the request failed with {type(error).__name__}; specjit's standard error has the details"
    return ApiError(message, HTTPStatus.INTERNAL_SERVER_ERROR)
