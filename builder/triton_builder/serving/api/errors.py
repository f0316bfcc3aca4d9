"""Errors in the shape that each client reads, and with the status that tells it whether to retry."""

import logging
import time
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

log = logging.getLogger(__name__)

TYPES = {401: "authentication_error", 500: "server_error", 503: "server_error"}
CODES = {(401, None): "invalid_api_key", (404, "model"): "model_not_found"}
SECONDS_BETWEEN_REFUSALS_LOGGED = 5
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    _quiet_until = 0.0

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.field = field

    def body(self, path: str) -> dict[str, Any]:
        if path.endswith("/rerank") and not path.startswith("/models/"):
            return {"message": self.message}
        if path.startswith("/models/"):
            return {"error": self.message}
        kind = TYPES.get(self.status, "invalid_request_error")
        code = CODES.get((self.status, self.field))
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": code}}

    def response(self, path: str) -> JSONResponse:
        if self._is_worth_logging():
            log.warning("request failed: %d for %.100r: %s", self.status, path, " ".join(self.message.split())[:1000])
        return JSONResponse(self.body(path), self.status, HEADERS.get(self.status))

    def _is_worth_logging(self) -> bool:
        """Under overload there are thousands of refusals."""
        if self.status != 503:
            return True
        if time.monotonic() < ApiError._quiet_until:
            return False
        ApiError._quiet_until = time.monotonic() + SECONDS_BETWEEN_REFUSALS_LOGGED
        return True


class TaskError(ApiError):
    """An error that came from Triton, whose own log has it."""

    def _is_worth_logging(self) -> bool:
        return False


def bad_field(field: str, problem: str) -> ApiError:
    return ApiError(400, f"{field}: {problem}", field)


def invalid(error: ValidationError | RequestValidationError) -> ApiError:
    """Returns the first of pydantic's findings."""
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        cause = first.get("ctx", {}).get("error", "").removesuffix(" at")
        place = f" at character {first['loc'][-1]}" if first["loc"] else ""  # pydantic's own parser has it in the cause
        return ApiError(400, f"the body is not JSON: {cause}{place}")
    field = ".".join(str(part) for part in first["loc"] if part != "body")
    if not field and first["type"] != "value_error":
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    problem = "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
    # A name may hold half a surrogate pair, which no response could.
    printable = field.encode(errors="replace").decode()[:200]
    return bad_field(printable or "body", problem.removeprefix("Value error, "))


def handle_in(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        if isinstance(error, ValidationError | RequestValidationError):
            error = invalid(error)
        elif isinstance(error, HTTPException) and isinstance(error.__cause__, UnicodeDecodeError):
            error = ApiError(400, "the body is not UTF-8")
        elif isinstance(error, HTTPException):  # an unknown route, or a form that does not parse
            error = ApiError(error.status_code, f"{error.detail}; /docs lists the routes")
        elif not isinstance(error, ApiError):
            error = ApiError(500, f"the API failed: {type(error).__name__}")
        return error.response(request.url.path)

    for kind in (ApiError, ValidationError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
