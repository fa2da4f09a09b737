"""The web page: its shell and files, which hold no data, and what is drawn for an incident."""

from fastapi import APIRouter, HTTPException, Request, Response

from tailwatch.api.dependencies import NOT_FOUND, ServiceDep, or_404
from tailwatch.web.assets import asset, is_asset, security_policy
from tailwatch.web.picture import Picture, picture_of
from tailwatch_pipelines.incidents.losses import Price
from tailwatch_pipelines.incidents.results import Incident

router = APIRouter()

HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
}


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
def page(request: Request) -> Response:
    return static_file("index.html", request)


@router.get("/favicon.ico", include_in_schema=False)
def icon(request: Request) -> Response:
    return static_file("icon.svg", request)


@router.get("/static/{name}", include_in_schema=False)
def static_file(name: str, request: Request) -> Response:
    if not is_asset(name):
        raise HTTPException(404, "there is no such file")
    file = asset(name)
    policy = security_policy("'self'", "'self'", "'self'") + "; frame-ancestors 'none'"
    headers = HEADERS | {"Content-Security-Policy": policy, "ETag": file.etag}
    if request.headers.get("if-none-match") == file.etag:
        return Response(status_code=304, headers=headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(file.compressed, headers=headers | {"Content-Encoding": "gzip"}, media_type=file.media_type)
    return Response(file.content, headers=headers, media_type=file.media_type)


@router.get("/api/v1/price", tags=["incidents"])
async def price(service: ServiceDep) -> Price:
    """The settings `incidents.gpu_hour_price` and `incidents.currency`, to give any GPU time as money."""
    return Price.of(service.settings.incidents)


@router.get("/api/v1/incidents/{id}/picture", tags=["incidents"], responses=NOT_FOUND)
def incident_picture(service: ServiceDep, id: str) -> Picture:
    """The tail of an incident's collectives, and the fabric between its origin and its victims."""
    incident = or_404(service.store.results.get("incidents", Incident, id), "there is no such incident")
    return picture_of(incident, service.history())
