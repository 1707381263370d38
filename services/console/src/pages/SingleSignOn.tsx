// Signing in through the OpenID Connect issuers whose tokens Runyard accepts. A session lasts as long as its tab.
import { useQuery } from "@tanstack/react-query";
import { AdminService, type SignOnOption } from "@proto/admin_pb";
import { explain } from "@/api/errors";
import { signInProblem } from "@/api/queries";
import { redeeming, signIn } from "@/api/session";
import { call, credential, isTransient, setCredential } from "@/api/transport";
import { replace } from "@/lib/route";
import { Button } from "@/ui/buttons";
import { Problem } from "@/ui/states";

const { startSignOn, finishSignOn } = AdminService.method;

const UNDER_WAY = "runyard.sign-on";
const SESSION = "runyard.sign-on-session";
const RENEW_EARLY_MS = 90_000;
const redirectUri = new URL("oauth/callback", location.href).href;

const read = (key: string) => JSON.parse(sessionStorage.getItem(key) ?? "null");
const keep = (key: string, value: object) => sessionStorage.setItem(key, JSON.stringify(value));

function leaveFor({ issuer, url, state, codeVerifier }: SignOnOption) {
  keep(UNDER_WAY, { issuer, state, codeVerifier, route: location.hash });
  location.assign(url);
}

/** Only the tab that left for the issuer knows the state, so a link from anybody else signs nobody in. */
async function land() {
  const query = /^#\/signed-in\?(.*)/.exec(location.hash)?.[1];
  if (query === undefined) return;
  const { issuer, state, codeVerifier, route } = read(UNDER_WAY) ?? {};
  sessionStorage.removeItem(UNDER_WAY);
  replace(route || "#/");
  if (state !== new URLSearchParams(query).get("state")) {
    return signInProblem.set("That sign-in did not start in this tab. Try again.");
  }
  redeeming.set(true);
  try {
    const callbackUrl = `${redirectUri}?${query}`;
    const { token, refreshToken } = await call(finishSignOn, { issuer, codeVerifier, callbackUrl });
    await signIn(token, false);
    keep(SESSION, { issuer, token, refreshToken });
  } catch (error) {
    signInProblem.set(explain(error));
  }
  redeeming.set(false);
}

function expiryOf(token: string) {
  return 1000 * JSON.parse(atob(token.split(".")[1]!.replaceAll("-", "+").replaceAll("_", "/"))).exp;
}

async function keepRenewing() {
  const { issuer, token, refreshToken } = read(SESSION) ?? {};
  if (token !== credential.get() || !refreshToken) sessionStorage.removeItem(SESSION);
  else if (expiryOf(token) - Date.now() < RENEW_EARLY_MS) {
    try {
      const renewed = await call(finishSignOn, { issuer, refreshToken });
      keep(SESSION, { issuer, token: renewed.token, refreshToken: renewed.refreshToken });
      if (token === credential.get()) setCredential(renewed.token);
    } catch (error) {
      if (!isTransient(error)) sessionStorage.removeItem(SESSION);
    }
  }
  setTimeout(keepRenewing, 20_000);
}

void land().then(keepRenewing);

export function SingleSignOn() {
  // With no such issuer the call is refused, which is no news to someone who is signing in.
  const offered = () => call(startSignOn, { redirectUri }).catch(() => ({ options: [] }));
  const options = useQuery({ queryKey: ["sign-on"], queryFn: offered }).data?.options ?? [];
  return options.map((option) =>
    option.problem ? (
      <Problem key={option.issuer} error={option.problem} />
    ) : (
      <Button key={option.issuer} tone="primary" onClick={() => leaveFor(option)}>
        Continue with {new URL(option.issuer).host}
      </Button>
    ),
  );
}
