"""Writes this pod's zone to a file, or nothing if it cannot be found.

Kubernetes copies a Node's zone into the EndpointSlices of its pods, even before they are ready.
Unlike the Node, those can be read with a Role in the namespace.

Arguments: the slices' path in the API, the pod's uid, the folder of the token, and the file.
"""

import http.client
import json
import os
import ssl
import sys
import time
from pathlib import Path

PATIENCE_S = 15
path, uid, account, file = sys.argv[1:]


def own_endpoints() -> list[dict[str, str]]:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    trust = ssl.create_default_context(cafile=Path(account, "ca.crt"))
    connection = http.client.HTTPSConnection(host, port, timeout=5, context=trust)
    token = Path(account, "token").read_text()
    connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
    if (reply := connection.getresponse()).status != 200:
        raise OSError(reply.read().decode())
    endpoints = (each for part in json.load(reply)["items"] for each in part["endpoints"] or ())
    return [each for each in endpoints if each.get("targetRef", {}).get("uid") == uid]


def find_zone() -> str:
    why, deadline = "no EndpointSlice lists it", time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        try:
            if found := own_endpoints():
                return found[0].get("zone", "")
        except Exception as error:  # The pod starts whatever goes wrong here.
            why = repr(error)
        time.sleep(0.25)
    print(f"Cannot find the zone of this pod: {why}. To start without one, set zoneFrom: none.")
    return ""


Path(file).write_text(find_zone())
