"""A stand-in for Grafana's HTTP API that gives its documented answers. It renders nothing."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INFINITY = "yesoreyeram-infinity-datasource"
ADMIN_TOKEN, EDITOR_TOKEN, ADMIN_PASSWORD = "glsa_admin_s3cret", "glsa_editor_s3cret", "p@ss/s3cret"
ROLES = {
    f"Bearer {ADMIN_TOKEN}": "Admin",
    f"Bearer {EDITOR_TOKEN}": "Editor",
    "Basic " + base64.b64encode(f"admin:{ADMIN_PASSWORD}".encode()).decode(): "Admin",
}


def refusal(status, message):
    return status, {"message": message}


class Grafana:
    def __init__(self):
        self.url = None
        self.sub_path = ""
        self.plugins = ["prometheus", INFINITY]
        # Older releases say 412.
        self.conflict = 409
        # Newer releases fill in defaults as they save.
        self.fills_defaults = False
        # The token that the Tailwatch behind the data source wants.
        self.tailwatch_token = None
        # Called with each request's method and path; an answer that it returns is sent in Grafana's place.
        self.intercept = lambda method, path: None
        self.folders, self.dashboards, self.datasources, self.secrets = {}, {}, {}, {}
        self.writes = []

    def edit(self, uid, **changes):
        board = self.dashboards[uid]["dashboard"]
        board.update(changes, version=board["version"] + 1)

    def answer(self, method, path, authorization, body):
        if intercepted := self.intercept(method, path):
            return intercepted
        if not path.startswith(f"{self.sub_path}/api/"):
            return 404, "<html>404 Not Found</html>"
        if not (role := ROLES.get(authorization)):
            return refusal(401, "Invalid API key" if authorization else "Unauthorized")
        route = f"{method} {path.removeprefix(self.sub_path + '/api').partition('?')[0]}"
        if "/datasources" in route and method != "GET" and role != "Admin":
            return refusal(403, "You'll need additional permissions to perform this action.")
        if method != "GET":
            self.writes.append(route)
        for pattern, handler in {
            "GET /plugins": lambda body: (200, [{"id": plugin} for plugin in self.plugins]),
            r"GET /folders/([\w-]+)": self._folder,
            "POST /folders": self._add_folder,
            r"GET /dashboards/uid/([\w-]+)": self._dashboard,
            "POST /dashboards/db": self._save_dashboard,
            r"GET /datasources/uid/([\w-]+)": self._datasource,
            r"GET /datasources/uid/([\w-]+)/health": self._health,
            "POST /datasources": self._add_datasource,
            r"PUT /datasources/uid/([\w-]+)": self._update_datasource,
        }.items():
            if match := re.fullmatch(pattern, route):
                return handler(body, *match.groups())
        return refusal(404, "Not found")

    def _folder(self, body, uid):
        return (200, self.folders[uid]) if uid in self.folders else refusal(404, "folder not found")

    def _add_folder(self, body):
        if body["uid"] in self.folders or any(folder["title"] == body["title"] for folder in self.folders.values()):
            return refusal(self.conflict, "a folder with the same name already exists in the current location")
        self.folders[body["uid"]] = body
        return 200, body

    def _dashboard(self, body, uid):
        return (200, self.dashboards[uid]) if uid in self.dashboards else refusal(404, "Dashboard not found")

    def _save_dashboard(self, body):
        board, folder = body["dashboard"], body.get("folderUid", "")
        stored = self.dashboards.get(board["uid"])
        if "id" in board or not re.fullmatch(r"[\w-]{1,40}", board["uid"]) or (folder and folder not in self.folders):
            return refusal(400, "bad id, uid or folder")
        if any(len(tag) > 50 for tag in board["tags"]):
            return refusal(400, "dashboard tag too long, max 50 characters")
        if stored and stored["meta"]["provisioned"]:
            return refusal(400, "Cannot save provisioned dashboard")
        version = stored["dashboard"]["version"] if stored else 0
        if stored and board.get("version") != version and not body.get("overwrite"):
            return refusal(self.conflict, "The dashboard has been changed by someone else")
        saved = board | {"id": 7, "version": version + 1} | ({"schemaVersion": 42} if self.fills_defaults else {})
        self.dashboards[board["uid"]] = {"dashboard": saved, "meta": {"folderUid": folder, "provisioned": False}}
        return 200, {"status": "success", "uid": board["uid"], "version": version + 1}

    def _datasource(self, body, uid):
        return (200, self.datasources[uid]) if uid in self.datasources else refusal(404, "Data source not found")

    def _health(self, body, uid):
        if self.tailwatch_token in (None, self.secrets.get("bearerToken")):
            return 200, {"status": "OK", "message": "Health check successful"}
        return 400, {"status": "ERROR", "message": "health check failed. http status code received: 401"}

    def _add_datasource(self, body):
        if any(source["name"] == body["name"] for source in self.datasources.values()):
            return refusal(409, "data source with the same name already exists")
        return self._store_datasource(body)

    def _update_datasource(self, body, uid):
        if self.datasources[uid]["readOnly"]:
            return refusal(403, "Cannot update read-only data source")
        return self._store_datasource(body)

    def _store_datasource(self, body):
        self.secrets |= body.pop("secureJsonData", {})
        fields = dict.fromkeys(self.secrets, True)
        self.datasources[body["uid"]] = body | {"id": 1, "readOnly": False, "secureJsonFields": fields}
        return 200, {"message": "Datasource saved"}


@contextmanager
def stand_in():
    grafana = Grafana()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = grafana.answer(
                self.command, self.path, self.headers["Authorization"], json.loads(sent or "{}")
            )
            content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
            self.send_response(status)
            if status in (301, 302):
                self.send_header("Location", answer)
            self.send_header("Content-Type", "text/html" if isinstance(answer, str) else "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        grafana.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield grafana
        finally:
            server.shutdown()
            thread.join()
