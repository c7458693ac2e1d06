"""The page's files, which hold no data and need no key."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response

from gateway.errors import Refusal

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "txt": "text/plain"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter(prefix="/dashboard")
    static = {file.name: file for file in files(__package__).joinpath("static").iterdir()}

    @router.get("/{name}")
    async def show_file(name: str) -> Response:
        if name not in static:
            raise Refusal(404, "The dashboard has no such file.", "not_found")
        kind = _TYPES[name.rpartition(".")[2]]
        return Response(static[name].read_bytes(), headers=_HEADERS, media_type=kind)

    @router.get("")
    async def show_page(request: Request) -> Response:
        # Its links are relative, so that it works under a proxy's prefix.
        if request.scope["raw_path"].endswith(b"/"):
            return Response(status_code=308, headers={"location": "../dashboard"})
        return await show_file("index.html")

    return router
