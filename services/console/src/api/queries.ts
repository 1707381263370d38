// Cached reads and one-off actions over any RPC in the generated descriptors.
import { create, toJson } from "@bufbuild/protobuf";
import type { DescMessage, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { QueryCache, QueryClient, skipToken, useInfiniteQuery, useMutation, useQuery } from "@tanstack/react-query";
import { store } from "@/lib/store";
import { call, hasCode, isTransient, setCredential } from "./transport";

export const POLL = { refetchInterval: 4000 };

/** Why the sign-in page is showing, if not by the person's choice. */
export const signInProblem = store("");

export const queryClient = new QueryClient({
  queryCache: new QueryCache({
    onError(error) {
      if (!hasCode(error, Code.Unauthenticated)) return;
      signInProblem.set("Your key or token has expired or was revoked. Sign in again.");
      setCredential(null);
    },
  }),
  defaultOptions: {
    // The server may be on this machine, so being offline is no reason to hold a request back.
    queries: { networkMode: "always", retry: (failures, error) => failures < 1 && isTransient(error) },
    mutations: { networkMode: "always" },
  },
});

/** Reads again whatever is on screen. A read that is under way may predate the change, so it starts over. */
export async function refresh() {
  await queryClient.cancelQueries({ predicate: (query) => !query.isStatic() });
  await queryClient.invalidateQueries();
}

type Options<T = unknown> = {
  refetchInterval?: number | ((query: { state: { data?: T } }) => number | false);
  staleTime?: number | "static";
};
type Paged = DescMessage & { field: { nextPageToken: unknown } };

const keyOf = <I extends DescMessage>(method: DescMethodUnary<I>, input: MessageInitShape<I> | null) => [
  method.name,
  input && toJson(method.input, create(method.input, input)),
];

/** Reads once there is an input. */
export function useRpc<I extends DescMessage, O extends DescMessage>(
  method: DescMethodUnary<I, O>,
  input: MessageInitShape<I> | null,
  options?: Options<MessageShape<O>>,
) {
  return useQuery<MessageShape<O>>({
    queryKey: keyOf(method, input),
    queryFn: input ? ({ signal }) => call(method, input, { signal }) : skipToken,
    ...options,
  });
}

const nextToken = (page: object) => (page as { nextPageToken: string }).nextPageToken;

/** Reads a list a page at a time. `data` holds the items so far, and `firstPage` whatever else a reply says. */
export function usePages<I extends DescMessage, O extends Paged, T>(
  method: DescMethodUnary<I, O>,
  input: MessageInitShape<I>,
  items: (page: MessageShape<O>) => T[],
  options?: Options,
) {
  const queryKey = [...keyOf(method, input), "pages"];
  const query = useInfiniteQuery({
    queryKey,
    queryFn: ({ pageParam, signal }) => call(method, { ...input, pageToken: pageParam }, { signal }),
    initialPageParam: "",
    getNextPageParam: (page) => nextToken(page) || undefined,
    select: ({ pages }) => pages.flatMap(items),
    ...options,
  });
  return { ...query, firstPage: queryClient.getQueryData<{ pages: MessageShape<O>[] }>(queryKey)?.pages[0] };
}

export async function allPages<I extends DescMessage, O extends Paged>(
  method: DescMethodUnary<I, O>,
  input: MessageInitShape<I>,
) {
  const pages: MessageShape<O>[] = [];
  let pageToken = "";
  do {
    const page = await call(method, { ...input, pageToken, pageSize: 200 });
    pages.push(page);
    pageToken = nextToken(page);
  } while (pageToken);
  return pages;
}

export function useAllPages<I extends DescMessage, O extends Paged>(
  method: DescMethodUnary<I, O>,
  input: MessageInitShape<I>,
  options?: Options,
) {
  return useQuery({ queryKey: [...keyOf(method, input), "all"], queryFn: () => allPages(method, input), ...options });
}

/** A change. However it ends, whatever is on screen is read again. */
export const useAction = <R, A = void>(act: (argument: A) => Promise<R>) =>
  useMutation({ mutationFn: act, onSettled: () => void refresh() });
