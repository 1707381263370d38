// The user's sign-ins to other systems. Sign-in links and issuers' redirects also land here.
import { Plug, Unplug } from "lucide-react";
import { useEffect, useState } from "react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { ConnectionState, ToolService } from "@proto/tool_pb";
import { useAction, useRpc } from "@/api/queries";
import { call } from "@/api/transport";
import { words } from "@/lib/format";
import { href, replace, useRoute } from "@/lib/route";
import { Button } from "@/ui/buttons";
import { Ask } from "@/ui/dialogs";
import { Badge, Page, When, type Tone } from "@/ui/layout";
import { Empty, Loaded, Notice, Problem } from "@/ui/states";
import { Table } from "@/ui/Table";

const { listConnections, revokeConnection, startSignIn } = ToolService.method;

const RETURN_KEY = "runyard.after-connecting";
const TONES: Partial<Record<ConnectionState, Tone>> = {
  [ConnectionState.CONNECTED]: "good",
  [ConnectionState.EXPIRED]: "warn",
};

/** Leaves in this tab, since the tab may be all that holds this user's key. */
async function goToIssuer(credential: string, linkFor = "") {
  const { url } = await call(startSignIn, { credential, linkFor });
  sessionStorage.setItem(RETURN_KEY, location.hash);
  location.assign(url);
}

export function ConnectButton({ credential, primary }: { credential: string; primary?: boolean }) {
  const leaving = useAction(() => goToIssuer(credential));
  return (
    <>
      <Button tone={primary ? "primary" : undefined} busy={leaving.isPending} onClick={() => leaving.mutate()}>
        Sign in to {credential}
      </Button>
      <Problem error={leaving.error} />
    </>
  );
}

/** Takes the step that the address asks for, and gives the name of what it connected. */
async function followAddress(params: URLSearchParams) {
  const [callbackUrl, credential] = [params.get("callback"), params.get("connect")];
  replace(href("connections"));
  if (!callbackUrl) return goToIssuer(credential!, params.get("for") ?? "").then(() => "");
  const connection = await call(OrchestratorService.method.finishSignIn, { callbackUrl });
  location.hash = sessionStorage.getItem(RETURN_KEY) ?? location.hash;
  sessionStorage.removeItem(RETURN_KEY);
  return connection.credential;
}

export function Connections() {
  const query = useRpc(listConnections, {});
  const { params } = useRoute();
  const arrival = useAction(followAddress);
  const [unconfirmed, setUnconfirmed] = useState("");
  useEffect(() => {
    if (params.get("callback") || params.get("connect")) arrival.mutate(params);
  }, [params]);

  async function revoke(credential: string) {
    const { revokedAtIssuer } = await call(revokeConnection, { credential });
    arrival.reset();
    setUnconfirmed(revokedAtIssuer ? "" : credential);
  }

  return (
    <Page title="Connections" about="Systems that agents reach as you, with your own rights.">
      <Problem error={arrival.error} />
      {arrival.data && <Notice>You are signed in to {arrival.data}. Runs that waited for it are going on.</Notice>}
      {unconfirmed && (
        <Notice tone="warn">
          Runyard has deleted its tokens for {unconfirmed}. The issuer did not confirm, so remove Runyard's access there
          too.
        </Notice>
      )}
      <Loaded query={query}>
        {({ connections }) =>
          connections.length ? (
            <Table
              label="Connections"
              rows={connections}
              rowKey={({ credential }) => credential}
              columns={[
                { title: "System", kind: "main", cell: ({ credential }) => <p className="strong">{credential}</p> },
                {
                  title: "State",
                  cell: ({ state }) => <Badge tone={TONES[state]}>{words(ConnectionState[state])}</Badge>,
                },
                { title: "Scopes", cell: ({ scopes }) => scopes.join(", ") || "–" },
                { title: "Signed in", cell: ({ connectTime }) => <When time={connectTime} /> },
                {
                  title: "Actions",
                  kind: "actions",
                  cell: ({ credential, state, connectTime }) => (
                    <div className="row end">
                      {state !== ConnectionState.CONNECTED && <ConnectButton credential={credential} />}
                      {connectTime && (
                        <Ask
                          icon={Unplug}
                          title={`Revoke ${credential}`}
                          verb="Revoke"
                          danger
                          act={() => revoke(credential)}
                        >
                          <p>A run that needs it will wait until you sign in again.</p>
                        </Ask>
                      )}
                    </div>
                  ),
                },
              ]}
            />
          ) : (
            <Empty icon={Plug} title="Nothing to sign in to">
              A system appears here once a tool names a credential of the kind <code>oauth</code>.
            </Empty>
          )
        }
      </Loaded>
    </Page>
  );
}
