import { useMutation } from "@tanstack/react-query";
import { useState } from "react";
import { signInProblem } from "@/api/queries";
import { signIn } from "@/api/session";
import logo from "@/logo.svg";
import { Button } from "@/ui/buttons";
import { Checkbox, TextField } from "@/ui/fields";
import { Problem } from "@/ui/states";
import { SingleSignOn } from "./SingleSignOn";

export function SignIn() {
  const [secret, setSecret] = useState("");
  const [remember, setRemember] = useState(false);
  const problem = signInProblem.use();
  const attempt = useMutation({ mutationFn: () => signIn(secret, remember) });
  return (
    <main className="gate">
      <title>Sign in · Runyard</title>
      <form
        className="card stack wide"
        onSubmit={(event) => {
          event.preventDefault();
          attempt.mutate();
        }}
      >
        <img src={logo} alt="" width={40} />
        <div>
          <h1>Sign in to Runyard</h1>
          <p className="muted">
            Paste an API key or a token, or open the link that <code>runyard serve</code> prints.
          </p>
        </div>
        <Problem error={attempt.error ?? problem} />
        <SingleSignOn />
        <TextField label="API key or token" type="password" required autoFocus value={secret} onChange={setSecret} />
        <Checkbox label="Stay signed in on this device" checked={remember} onChange={setRemember} />
        <Button type="submit" tone="primary" busy={attempt.isPending}>
          Sign in
        </Button>
      </form>
    </main>
  );
}
