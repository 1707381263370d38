import type { DescMessage, DescMethodUnary, MessageInitShape } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";
import { store } from "@/lib/store";

const STORAGE_KEY = "runyard.credential";

export const credential = store(sessionStorage.getItem(STORAGE_KEY) ?? localStorage.getItem(STORAGE_KEY));

/** Keeps a key for this tab or, with `remember`, for this browser. Null forgets it. */
export function setCredential(secret: string | null, remember = false) {
  sessionStorage.removeItem(STORAGE_KEY);
  localStorage.removeItem(STORAGE_KEY);
  if (secret) (remember ? localStorage : sessionStorage).setItem(STORAGE_KEY, secret);
  credential.set(secret);
}

export const transport = createConnectTransport({
  baseUrl: new URL(".", location.href).href,
  useBinaryFormat: true,
  interceptors: [
    (next) => (request) => {
      const secret = credential.get();
      if (secret && !request.header.has("authorization")) request.header.set("authorization", `Bearer ${secret}`);
      return next(request);
    },
  ],
});

export async function call<I extends DescMessage, O extends DescMessage>(
  method: DescMethodUnary<I, O>,
  input: MessageInitShape<I>,
  options: { signal?: AbortSignal; headers?: HeadersInit } = {},
) {
  return (await transport.unary(method, options.signal, undefined, options.headers, input)).message;
}

export const hasCode = (error: unknown, ...codes: Code[]) => codes.includes(ConnectError.from(error).code);

/** Whether trying again may help. A failed fetch and a stream cut short arrive as the last two codes. */
export const isTransient = (error: unknown) =>
  hasCode(error, Code.Unavailable, Code.DeadlineExceeded, Code.ResourceExhausted, Code.Unknown, Code.Internal);
