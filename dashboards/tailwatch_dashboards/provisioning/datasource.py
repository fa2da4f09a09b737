"""The Infinity data source through which Grafana reads Tailwatch."""

from tailwatch_dashboards.provisioning.addresses import parse_address
from tailwatch_dashboards.provisioning.report import ProvisionError
from tailwatch_dashboards.queries import INFINITY, Json

NAME = "Tailwatch"
FOLDER_UID = "tailwatch"


def datasource(tailwatch_url: str | None, read_token: str | None) -> Json:
    address = parse_address(tailwatch_url or "", "Tailwatch's")
    if address.login:
        raise ProvisionError("Tailwatch's address must hold no password: every Grafana viewer could read it")
    return {
        **INFINITY,
        "name": NAME,
        "access": "proxy",
        "url": address.url,
        "jsonData": {
            "auth_method": "bearerToken" if read_token else "none",
            "allowedHosts": [address.url],
            # Infinity's own check calls nothing. This route needs the token, so the check proves that too.
            "customHealthCheckEnabled": True,
            "customHealthCheckUrl": f"{address.url}/api/v1/status",
        },
        **({"secureJsonData": {"bearerToken": read_token}} if read_token else {}),
    }
