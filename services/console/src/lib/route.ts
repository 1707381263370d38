// Routes live in the fragment, `#/runs/ID?tab=events`, so the gateway serves one page.
import { store } from "./store";

function parse() {
  const [path = "", query] = location.hash.slice(2).split("?");
  try {
    return { path: path.split("/").map(decodeURIComponent), params: new URLSearchParams(query) };
  } catch {
    return { path: [path], params: new URLSearchParams() };
  }
}

const route = store(parse());
const lastAddresses = new Map<string, string>();

function follow() {
  route.set(parse());
  lastAddresses.set(route.get().path.join("/"), location.hash);
}

follow();
addEventListener("hashchange", follow);

export const useRoute = route.use;

export const href = (...path: string[]) => `#/${path.map(encodeURIComponent).join("/")}`;

/** A page with the filters that it last had. */
export const hrefBackTo = (page: string) => lastAddresses.get(page) ?? href(page);

export function navigate(...path: string[]) {
  location.hash = href(...path);
}

/** Changes the address and adds no entry to the history. */
export function replace(hash: string) {
  history.replaceState(null, "", hash);
  follow();
}

/** State kept in the address, so that it survives a reload and can be shared. */
export function useParam(name: string, fallback = "") {
  const set = (value: string) => {
    const { path, params } = parse();
    if (value === fallback) params.delete(name);
    else params.set(name, value);
    replace(href(...path) + (params.size ? `?${params}` : ""));
  };
  return [useRoute().params.get(name) ?? fallback, set] as const;
}
