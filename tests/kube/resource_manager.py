"""usage: unshare --net resource_manager.py SCRIPT

Runs a shell script whose `az` is signed in to a mock of Azure Resource Manager, and prints what it created, as one
JSON object keyed by resource ID. The mock checks the token and the form of each ID, but none of Azure's own rules.
"""

import json
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOOLS = Path.home() / ".cache/causeway"
SUBSCRIPTION = "00000000-0000-0000-0000-000000000000"
TOKEN = "mock"
RESOURCE = re.compile(
    rf"/subscriptions/{SUBSCRIPTION}/resourceGroups/[\w-]+/providers/Microsoft\.Network/"
    r"(virtualNetworks/[\w-]+/virtualNetworkPeerings|networkSecurityGroups/[\w-]+/securityRules)/[\w-]+"
)
created = {}


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body):
        body = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Identity(Handler):
    def do_GET(self):
        self.answer(200, {"token_type": "Bearer", "access_token": TOKEN, "expires_on": str(2**32)})


class Manager(Handler):
    def do_PUT(self):
        name, body = self.path.partition("?")[0], self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"error": {"code": "AuthenticationFailed", "message": name}})
        if not RESOURCE.fullmatch(name) or name in created:
            return self.answer(400, {"error": {"code": "UnknownOrRepeated", "message": name}})
        created[name] = json.loads(body)["properties"]
        self.do_GET()

    def do_GET(self):
        name = self.path.partition("?")[0]
        if name not in created:
            return self.answer(404, {"error": {"code": "ResourceNotFound", "message": name}})
        self.answer(200, {"id": name, "properties": created[name] | {"provisioningState": "Succeeded"}})


def serve(handler, tls=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/"


def run(script, home):
    # The CLI sends a token only over TLS.
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = "-subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"openssl {request} {names}".split(), cwd=home, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(home / "cert", home / "key")
    manager, identity = serve(Manager, tls), serve(Identity)

    # What `az cloud register` and `az login --identity` would leave.
    endpoints = ["resource_manager", "active_directory", "active_directory_resource_id"]
    (home / "clouds.config").write_text(
        "[mock]\n" + "".join(f"endpoint_{e} = {manager}\n" for e in endpoints)
    )
    account = {
        "id": SUBSCRIPTION,
        "tenantId": SUBSCRIPTION,
        "name": "mock",
        "environmentName": "mock",
        "state": "Enabled",
        "isDefault": True,
        "user": {"name": "systemAssignedIdentity", "type": "servicePrincipal", "assignedIdentityInfo": "MSI"},
    }
    (home / "azureProfile.json").write_text(json.dumps({"subscriptions": [account]}))
    environment = {
        "PATH": f"{TOOLS}/azure-cli/bin:/usr/bin:/bin",
        "PYTHONPATH": f"{TOOLS}/azure-cli:{TOOLS}/azure-core",
        "HOME": home,
        "SUBSCRIPTION": SUBSCRIPTION,
        "AZURE_CONFIG_DIR": home,
        "AZURE_CLOUD_NAME": "mock",
        "AZURE_CORE_COLLECT_TELEMETRY": "false",
        "IDENTITY_ENDPOINT": identity,
        "IDENTITY_HEADER": "mock",
        "REQUESTS_CA_BUNDLE": home / "cert",
        # Anything else, such as its look for a newer version, is refused at once.
        "HTTPS_PROXY": identity,
        "NO_PROXY": "127.0.0.1",
    }
    subprocess.run(["bash", "-euxc", script], env=environment, stdout=sys.stderr, check=True)


if __name__ == "__main__":
    if socket.if_nameindex() != [(1, "lo")]:
        sys.exit(__doc__)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as home:
        run(sys.argv[1], Path(home))
    print(json.dumps(created))
