// The main job, through types that are generated from /openapi.json. It has no casts.

import createClient from "openapi-fetch";
import type { components, paths } from "./api.js";

type Problem = components["schemas"]["Problem"];

function ok<T>({ data, error }: { data?: T; error?: Problem }): T {
  if (data === undefined) throw new Error(error?.detail);
  return data;
}

export async function job(baseUrl: string, token: string) {
  const api = createClient<paths>({ baseUrl, headers: { Authorization: `Bearer ${token}` } });
  const x = { path: { name: "runs/x" } };

  const body = { name: x.path.name, shape: [2, 3], dtype: "float32" };
  const allocated = ok(await api.POST("/v1/tensors", { body }));
  const resized = await api.POST("/v1/tensors/{name}:resize", {
    params: { ...x, header: { "If-Match": `"${allocated.version}"`, "Idempotency-Key": "once" } },
    body: { shape: [2, 4] },
  });
  const stale = await api.POST("/v1/tensors/{name}:fill", {
    params: { ...x, header: { "If-Match": `"${allocated.version}"` } },
    body: { value: "nan" },
  });
  ok(await api.POST("/v1/tensors/{name}:fill", { params: x, body: { value: 1.5 } }));
  ok(await api.POST("/v1/tensors/{name}:reshape", { params: x, body: { shape: [-1], name: "y" } }));

  const y = { path: { name: "y" } };
  ok(
    await api.PATCH("/v1/data/{name}", {
      params: { ...y, query: { index: ":2", shape: "2", dtype: "float32" } },
      body: new Float32Array([7, 8]),
      bodySerializer: (bytes) => bytes,
    }),
  );
  const bytes = ok(await api.GET("/v1/data/{name}", { params: y, parseAs: "arrayBuffer" }));
  const stats = ok(await api.POST("/v1/tensors/{name}:stats", { params: y }));

  const batch = ok(
    await api.POST("/v1/batch", {
      body: {
        operations: [
          { op: "full", shape: [6], fill_value: { real: 1, imag: 2 } },
          { op: "reshape", tensor: { result: 0 }, shape: [2, 3], name: "grid" },
        ],
      },
    }),
  );
  const last = typeof batch === "string" ? null : batch.results[1];

  return {
    shape: ok(resized).shape,
    refusal: stale.error?.type,
    values: [...new Float32Array(bytes)],
    max: stats.max,
    grid: last && typeof last === "object" && "dtype" in last ? last.dtype : null,
  };
}

// The types are worth something only if they also refuse.
export function mistakes(api: ReturnType<typeof createClient<paths>>) {
  // @ts-expect-error: a shape is a list
  api.POST("/v1/tensors", { body: { shape: "2,3" } });
  // @ts-expect-error: there is no such operation
  api.POST("/v1/batch", { body: { operations: [{ op: "explode" }] } });
}
