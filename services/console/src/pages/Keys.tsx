import { timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { Ban, KeyRound, Plus } from "lucide-react";
import { useState } from "react";
import { Role } from "@proto/access_pb";
import { AdminService, type ApiKey } from "@proto/admin_pb";
import { usePages } from "@/api/queries";
import { call } from "@/api/transport";
import { plural, words } from "@/lib/format";
import { href } from "@/lib/route";
import { Ask, SecretDialog } from "@/ui/dialogs";
import { Select, TextField } from "@/ui/fields";
import { Badge, Page, When } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";

const { createApiKey, listApiKeys, revokeApiKey } = AdminService.method;

const ROLES = [
  [Role.MEMBER, "Member: runs agents, sees their own data"],
  [Role.REVIEWER, "Reviewer: also decides the tenant's approvals"],
  [Role.AUTHOR, "Author: also writes and tests agents, for CI"],
  [Role.SERVICE, "Service: acts as a member for any user"],
  [Role.ADMIN, "Admin: sees and changes the whole tenant"],
] as const;

function standing({ revokeTime, expireTime }: ApiKey) {
  if (revokeTime) return "Revoked";
  return expireTime && timestampMs(expireTime) < Date.now() ? "Expired" : "Active";
}

export function Keys() {
  const query = usePages(listApiKeys, {}, (page) => page.keys);
  const [secret, setSecret] = useState("");

  async function create(field: (name: string) => string) {
    const days = Number(field("days"));
    const expireTime = days ? timestampFromMs(Date.now() + days * 86_400_000) : undefined;
    setSecret(
      (
        await call(createApiKey, {
          user: field("user").trim(),
          name: field("name"),
          role: Number(field("role")),
          expireTime,
        })
      ).secret,
    );
  }

  return (
    <Page
      title="Keys"
      about="API keys for people and services. Only their hashes are stored."
      actions={
        <Ask primary icon={Plus} label="New key" title="New key" verb="Create" act={create}>
          <TextField label="User" name="user" required maxLength={256} />
          <TextField label="Name" name="name" hint="What it is for." maxLength={256} />
          <Select label="Role" name="role" options={[...ROLES]} />
          <Select
            label="Expires"
            name="days"
            options={[[0, "Never"], ...[1, 30, 90, 365].map((days) => [days, `In ${plural(days, "day")}`] as const)]}
          />
        </Ask>
      }
    >
      <Loaded
        query={query}
        empty={
          <Empty icon={KeyRound} title="No keys yet">
            The root key is not listed. Make one for each person and service.
          </Empty>
        }
      >
        {(keys) => (
          <Table
            label="Keys"
            rows={keys}
            rowKey={(key) => key.id}
            columns={[
              {
                title: "Key",
                kind: "main",
                cell: (key) => (
                  <>
                    <p className="strong">{key.name || "Unnamed"}</p>
                    <a
                      className="muted small mono"
                      title="Its entries in the audit log"
                      href={`${href("audit")}?query=${key.id}`}
                    >
                      {key.id}
                    </a>
                  </>
                ),
              },
              { title: "User", cell: (key) => key.user },
              { title: "Role", cell: (key) => words(Role[key.role]) },
              {
                title: "State",
                cell: (key) => <Badge tone={standing(key) === "Active" ? "good" : "plain"}>{standing(key)}</Badge>,
              },
              { title: "Created", cell: (key) => <When time={key.createTime} /> },
              { title: "Expires", cell: (key) => <When time={key.expireTime} /> },
              {
                title: "Actions",
                kind: "actions",
                cell: (key) =>
                  standing(key) === "Active" && (
                    <Ask
                      icon={Ban}
                      title={`Revoke ${key.name || key.id}`}
                      verb="Revoke"
                      danger
                      act={() => call(revokeApiKey, { id: key.id })}
                    >
                      <p>It stops working everywhere within ten seconds. This cannot be undone.</p>
                    </Ask>
                  ),
              },
            ]}
          />
        )}
      </Loaded>
      {secret && <SecretDialog title="Your new key" secret={secret} onClose={() => setSecret("")} />}
    </Page>
  );
}
