"""An authorization server that forgives nothing: it checks PKCE, and a refresh token used twice ends its grant."""

import asyncio
import base64
import hashlib
import secrets
from urllib.parse import parse_qsl, urlencode, urlsplit

from runyard.v1 import tool_pb2 as pb
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.runs import all_events, of_kind


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


class StrictIssuer(ToolEndpoint):
    def __init__(self):
        super().__init__(self._answer)
        self.live, self.issued, self.forms = set(), [], []
        self.refresh_tokens, self._codes = set(), {}
        self.lifetime, self.delay = 3600, 0

    def client(self, **more):
        return {"issuer": self.url, "client_id": "runyard", "client_secret": "client-s3cret", **more}

    def grants(self, kind):
        return [form for form in self.forms if form.get("grant_type", "").endswith(kind)]

    def consent(self, url):
        """Where the browser lands once its user has agreed."""
        asked, code = query_of(url), secrets.token_hex()
        self._codes[code] = asked
        return f"{asked['redirect_uri']}?{urlencode({'code': code, 'state': asked['state']})}"

    async def sign_in(self, user, credential="shop"):
        started = await user.tool.StartSignIn(pb.StartSignInRequest(credential=credential))
        return await user.orchestrator.FinishSignIn(pb.FinishSignInRequest(callback_url=self.consent(started.url)))

    async def _answer(self, request):
        if request.path == "/.well-known/oauth-authorization-server":
            paths = {f"{name}_endpoint": f"{self.url}/{name}" for name in ("authorization", "token", "revocation")}
            more = {"registration_endpoint": f"{self.url}/register", "code_challenge_methods_supported": ["S256"]}
            return {"issuer": self.url, **paths, **more}
        if request.path == "/register":
            return Reply({**request.json, "client_id": "registered"}, status=201)
        if request.path not in ("/token", "/revocation"):
            return Reply(status=404)
        self.forms.append(form := dict(parse_qsl(request.body.decode())))
        basic = f"Basic {base64.b64encode(b'runyard:client-s3cret').decode()}"
        if request.headers.get("authorization") != basic and form.get("client_id") != "registered":
            return Reply({"error": "invalid_client"}, status=401)
        if request.path == "/revocation":
            self.refresh_tokens.discard(form["token"])
            return {}
        if not self._allows(form):
            return Reply({"error": "invalid_grant", "error_description": str(form)}, status=400)
        await asyncio.sleep(self.delay)
        tokens = {"access_token": f"at-{secrets.token_hex()}", "refresh_token": f"rt-{secrets.token_hex()}"}
        self.live.add(tokens["access_token"])
        self.refresh_tokens.add(tokens["refresh_token"])
        self.issued += tokens.values()
        return {**tokens, "token_type": "Bearer", "expires_in": self.lifetime}

    def _allows(self, form):
        if form["grant_type"] == "authorization_code":
            asked, digest = self._codes.pop(form["code"], {}), hashlib.sha256(form["code_verifier"].encode()).digest()
            return asked.get("code_challenge") == base64.urlsafe_b64encode(digest).decode().rstrip("=")
        if form["grant_type"] == "refresh_token":
            fresh = form["refresh_token"] in self.refresh_tokens
            self.refresh_tokens -= {form["refresh_token"]} if fresh else set(self.refresh_tokens)
            return fresh
        return form.get("subject_token", "user").startswith("user")


def tokens_sent(endpoint):
    return [request.headers.get("authorization", "").removeprefix("Bearer ") for request in endpoint.received]


async def results(user, run):
    return [each.result for each in of_kind(await all_events(user, run), "tool_finished")]
