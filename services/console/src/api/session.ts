import { createContext, use } from "react";
import { Role } from "@proto/access_pb";
import { AdminService, type WhoAmIResponse } from "@proto/admin_pb";
import { forgetKept, useKept } from "@/lib/kept";
import { replace } from "@/lib/route";
import { store } from "@/lib/store";
import { explain } from "./errors";
import { signInProblem } from "./queries";
import { call, credential, setCredential } from "./transport";

export const Me = createContext<WhoAmIResponse>(null!);
export const useMe = () => use(Me);
export const useIsAdmin = () => useMe().role === Role.ADMIN;
export const useWritesAgents = () => [Role.ADMIN, Role.AUTHOR].includes(useMe().role);

/** State that outlives a reload, and that whoever signs in next does not see. */
export function useOwn<T>(storage: Storage, name: string, fallback: T) {
  const { tenant, user } = useMe();
  return useKept(storage, JSON.stringify([tenant, user, name]), fallback);
}

export const redeeming = store(false);

/** Trades the code in a sign-in link for a key. The code leaves the address and the history first. */
async function redeemLink() {
  const code = /^#code=(.+)/.exec(location.hash)?.[1];
  if (!code) return;
  replace("#/");
  redeeming.set(true);
  try {
    setCredential((await call(AdminService.method.signIn, { code })).secret, true);
  } catch (error) {
    signInProblem.set(`That sign-in link did not work: ${explain(error)}`);
  }
  redeeming.set(false);
}

void redeemLink();
addEventListener("hashchange", redeemLink);

// Signing out in one tab signs out the others that share its key.
addEventListener("storage", ({ oldValue, newValue }) => {
  if (oldValue && oldValue === credential.get() && !newValue) credential.set(null);
});

export async function signIn(pasted: string, remember: boolean) {
  const secret = pasted.trim().replace(/^Bearer\s+/i, "");
  if (!/^[!-~]+$/.test(secret)) throw new Error("That is not a key or token: it holds spaces or unusual characters.");
  await call(AdminService.method.whoAmI, {}, { headers: { authorization: `Bearer ${secret}` } });
  setCredential(secret, remember);
}

/** Loading the page again leaves nothing of this person's in memory. */
export function signOut() {
  setCredential(null);
  forgetKept();
  replace("#/");
  location.reload();
}
