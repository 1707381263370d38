import { useQuery } from "@tanstack/react-query";
import { useEffect } from "react";
import { AdminService } from "@proto/admin_pb";
import { queryClient } from "./api/queries";
import { Me, redeeming } from "./api/session";
import { call, credential } from "./api/transport";
import { SignIn } from "./pages/SignIn";
import { Shell } from "./Shell";
import { Loaded, Loading } from "./ui/states";

function Session() {
  const me = useQuery({ queryKey: ["me"], queryFn: () => call(AdminService.method.whoAmI, {}), staleTime: "static" });
  useEffect(() => () => queryClient.clear(), []);
  if (!me.data) {
    return (
      <main className="gate">
        <Loaded query={me}>{() => null}</Loaded>
      </main>
    );
  }
  return (
    <Me value={me.data}>
      <Shell />
    </Me>
  );
}

export function App() {
  const secret = credential.use();
  if (redeeming.use()) return <Loading />;
  return secret ? <Session /> : <SignIn />;
}
