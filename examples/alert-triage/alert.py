"""Stands in for a monitor, which signs alerts by the Standard Webhooks scheme: python alert.py ID SERVICE MESSAGE"""

import base64
import hmac
import json
import os
import sys
import time
from urllib.request import Request, urlopen

alert_id, service, message = sys.argv[1:]
body = json.dumps({"service": service, "message": message})
now = str(int(time.time()))
secret = base64.b64decode(os.environ["ALERT_SECRET"].removeprefix("whsec_"))
signature = base64.b64encode(hmac.digest(secret, f"{alert_id}.{now}.{body}".encode(), "sha256")).decode()
headers = {"webhook-id": alert_id, "webhook-timestamp": now, "webhook-signature": f"v1,{signature}"}

with urlopen(Request("http://127.0.0.1:8080/api/v1/triggers/default/alerts", body.encode(), headers)) as reply:
    print(json.load(reply)["runId"])
