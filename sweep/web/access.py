"""Access control for the servers of `sweep ui`: a token, and checks of Host and Origin."""

import secrets
from collections.abc import Iterable
from http import HTTPStatus
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug import Request, Response

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
TOKEN_PARAMETER = "token"
RESPONSE_HEADERS = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def _find_origin_error(request: Request) -> str | None:
    """Return why `request` may come from another site's page, or None if it does not."""
    host = request.headers.get("Host", "")
    name, _, port = host.rpartition(":")
    # Any port is valid, because an SSH tunnel may map it. Another name indicates DNS rebinding.
    if (name if port.isdecimal() else host) not in LOOPBACK_NAMES:
        return f"The Host header must be one of {', '.join(LOOPBACK_NAMES)}."
    # Browsers omit Origin from the requests of <script> and <img>, but send Sec-Fetch-Site.
    is_other_site = request.headers.get("Sec-Fetch-Site") in ("same-site", "cross-site")
    is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    if request.origin not in (None, f"http://{host}") or (is_other_site and not is_link):
        return "Requests from another origin are refused."
    return None


def _is_equal(provided: str | None, expected: str) -> bool:
    return secrets.compare_digest((provided or "").encode(), expected.encode())


class AccessGuard:
    """WSGI middleware that requires a token, in the query or in the cookie that it then sets.

    Attributes:
        token: Is valid for the life of the server.
    """

    def __init__(self, app: WSGIApplication, port: int) -> None:
        self._app = app
        self._cookie_name = f"sweep-token-{port}"  # The ports of one host share their cookies.
        self.token = secrets.token_urlsafe(24)
        self._single_use_token: str | None = None

    def create_single_use_token(self) -> str:
        """Return a token for a browser's command line, which other local users can read."""
        self._single_use_token = secrets.token_urlsafe(24)
        return self._single_use_token

    def _redeem_query_token(self, token: str | None) -> bool:
        if self._single_use_token and _is_equal(token, self._single_use_token):
            self._single_use_token = None
            return True
        return _is_equal(token, self.token)

    def _create_response(self, request: Request) -> Response:
        if error := _find_origin_error(request):
            return Response(error, HTTPStatus.FORBIDDEN)
        has_query_token = self._redeem_query_token(request.args.get(TOKEN_PARAMETER))
        if not (has_query_token or _is_equal(request.cookies.get(self._cookie_name), self.token)):
            message = "The token is missing or invalid. Open the link that `sweep ui` printed."
            return Response(message, HTTPStatus.UNAUTHORIZED)
        response = Response.from_app(self._app, request.environ)
        if has_query_token:
            response.set_cookie(self._cookie_name, self.token, httponly=True, samesite="Lax")
        return response

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        response = self._create_response(Request(environ))
        response.headers.update(RESPONSE_HEADERS)
        return response(environ, start_response)
