import { useMe } from "@/api/session";
import { Code } from "@/ui/Exact";
import { Facts } from "@/ui/layout";

function WebhookAddress({ name }: { name: string }) {
  const path = `api/v1/triggers/${encodeURIComponent(useMe().tenant)}/${name}`;
  return <code>{new URL(path, location.href).href}</code>;
}

const HEADERS = `webhook-id: ID
webhook-timestamp: SECONDS
webhook-signature: v1,base64(HMAC-SHA256(KEY, "ID.SECONDS.BODY"))`;

/** Where a webhook's sender posts, and how it signs. */
export function Signing({ name }: { name: string }) {
  return (
    <>
      <Facts of={{ "POST to": <WebhookAddress name={name} /> }} />
      <p>
        Any Standard Webhooks library can sign it. By hand, send these headers. ID is unique to the delivery, SECONDS is
        the Unix time, and KEY is the secret after <code>whsec_</code>, decoded from base64.
      </p>
      <Code text={HEADERS} whole />
    </>
  );
}
