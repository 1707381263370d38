import * as icons from "lucide-react";
import { Component, useLayoutEffect, useRef, useState, type ReactNode } from "react";
import { Role } from "@proto/access_pb";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { useRpc } from "./api/queries";
import { signOut, useMe } from "./api/session";
import { words } from "./lib/format";
import { href, useRoute } from "./lib/route";
import logo from "./logo.svg";
import { Agents } from "./pages/agents/Agents";
import { Audit } from "./pages/Audit";
import { Chat } from "./pages/chat/Chat";
import { Connections } from "./pages/Connections";
import { Dashboard } from "./pages/dashboard/Dashboard";
import { Keys } from "./pages/Keys";
import { Knowledge } from "./pages/knowledge/Knowledge";
import { Providers } from "./pages/Providers";
import { Review } from "./pages/Review";
import { Runs } from "./pages/runs/Runs";
import { Tests } from "./pages/tests/Tests";
import { Tools } from "./pages/Tools";
import { Triggers } from "./pages/triggers/Triggers";
import { IconButton } from "./ui/buttons";
import { Page } from "./ui/layout";
import { Empty, Problem } from "./ui/states";
import { ThemeButton } from "./ui/theme";

interface Destination {
  name: string;
  group: string;
  icon: icons.LucideIcon;
  view: () => ReactNode;
  roles?: Role[];
}

const DESTINATIONS: Destination[] = [
  { name: "chat", group: "Work", icon: icons.MessageSquare, view: Chat },
  { name: "runs", group: "Work", icon: icons.ChartNoAxesGantt, view: Runs },
  { name: "review", group: "Work", icon: icons.ShieldCheck, view: Review },
  { name: "dashboard", group: "Work", icon: icons.ChartColumn, view: Dashboard },
  { name: "agents", group: "Build", icon: icons.Bot, view: Agents },
  { name: "tests", group: "Build", icon: icons.FlaskConical, view: Tests, roles: [Role.ADMIN, Role.AUTHOR] },
  { name: "knowledge", group: "Build", icon: icons.BookOpen, view: Knowledge },
  { name: "tools", group: "Build", icon: icons.Wrench, view: Tools },
  { name: "triggers", group: "Build", icon: icons.Zap, view: Triggers, roles: [Role.ADMIN] },
  { name: "connections", group: "Manage", icon: icons.Plug, view: Connections },
  { name: "providers", group: "Manage", icon: icons.Cpu, view: Providers, roles: [Role.ADMIN, Role.SERVICE] },
  { name: "keys", group: "Manage", icon: icons.KeyRound, view: Keys, roles: [Role.ADMIN] },
  { name: "audit", group: "Manage", icon: icons.ScrollText, view: Audit, roles: [Role.ADMIN] },
];

function PendingCount() {
  const request = { pendingOnly: true, pageSize: 20 };
  const { data } = useRpc(OrchestratorService.method.listApprovals, request, { refetchInterval: 10_000 });
  if (!data?.approvals.length) return null;
  return (
    <span className="badge warn">
      {data.approvals.length}
      {data.nextPageToken && "+"}
      <span className="sr-only"> waiting</span>
    </span>
  );
}

function Missing() {
  return (
    <Page title="Not found">
      <Empty icon={icons.Compass} title="There is no such page for your role">
        <a href={href("chat")}>Go to Chat</a>
      </Empty>
    </Page>
  );
}

/** Keeps a fault in one page from blanking the whole console. */
class Boundary extends Component<{ children: ReactNode }, { error?: Error }> {
  state: { error?: Error } = {};
  static getDerivedStateFromError = (error: Error) => ({ error });
  render() {
    if (!this.state.error) return this.props.children;
    return (
      <Page title="This page failed">
        <Problem error={this.state.error.message} retry={() => this.setState({ error: undefined })} />
      </Page>
    );
  }
}

export function Shell() {
  const me = useMe();
  const { path } = useRoute();
  const [menuOpen, setMenuOpen] = useState(false);
  const main = useRef<HTMLElement>(null);
  const scrolled = useRef(new Map<string, number>());
  const allowed = DESTINATIONS.filter(({ roles }) => !roles || roles.includes(me.role));
  const current = allowed.find(({ name }) => name === (path[0] || "chat"));
  const View = current?.view ?? Missing;

  // Keyboards and screen readers start each page at its top. A page that was seen before is scrolled as it was left.
  useLayoutEffect(() => {
    if (!main.current?.contains(document.activeElement)) main.current?.focus({ preventScroll: true });
    main.current?.scrollTo(0, scrolled.current.get(location.hash) ?? 0);
  }, [path.join("/")]);

  return (
    <div className="shell">
      <header className="sidebar" data-open={menuOpen}>
        <button className="skip" onClick={() => main.current?.focus()}>
          Skip to content
        </button>
        <div className="brand">
          <img src={logo} alt="" /> Runyard
          <IconButton icon={icons.Menu} label="Menu" aria-expanded={menuOpen} onClick={() => setMenuOpen(!menuOpen)} />
        </div>
        <nav aria-label="Pages" onClick={() => setMenuOpen(false)}>
          {[...new Set(allowed.map(({ group }) => group))].map((group) => (
            <div key={group}>
              <p className="eyebrow">{group}</p>
              {allowed
                .filter((destination) => destination.group === group)
                .map(({ name, icon: Icon }) => (
                  <a key={name} href={href(name)} className="nav-link" aria-current={name === current?.name && "page"}>
                    <Icon /> <span className="grow">{words(name)}</span> {name === "review" && <PendingCount />}
                  </a>
                ))}
            </div>
          ))}
        </nav>
        <div className="account">
          <div className="grow">
            <p className="clip strong">{me.user}</p>
            <p className="clip muted small">
              {words(Role[me.role])} · {me.tenant}
            </p>
          </div>
          <ThemeButton />
          <IconButton icon={icons.LogOut} label="Sign out" onClick={signOut} />
        </div>
      </header>
      <main
        ref={main}
        tabIndex={0}
        onScroll={({ currentTarget }) => scrolled.current.set(location.hash, currentTarget.scrollTop)}
      >
        <Boundary key={current?.name}>
          <View />
        </Boundary>
      </main>
    </div>
  );
}
