"""The console's static bundle."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

import runyard
from runyard.kit.errors import NotFound


def _bundle() -> dict[str, Path]:
    """Each file by its address. Only these are served, so no path can lead elsewhere."""
    # A checkout spreads the namespace package over two folders, and a wheel has one.
    folders = [Path(folder, "console") for folder in runyard.__path__]
    files = {file.relative_to(folder).as_posix(): file for folder in folders for file in folder.rglob("*.*")}
    return {"/" + name.removesuffix("index.html"): file for name, file in files.items()}


def routes() -> list[Route]:
    bundle = _bundle()

    async def serve(request: Request) -> Response:
        if (file := bundle.get(request.scope["path"])) is None:
            raise NotFound("NO_ROUTE", "the console has no such file")
        # The name of an asset changes with its content.
        caching = "public, max-age=31536000, immutable" if file.parent.name == "assets" else "no-cache"
        return FileResponse(file, headers={"cache-control": caching})

    return [Route(path, serve) for path in ("/", "/{file}", "/assets/{file}")]
