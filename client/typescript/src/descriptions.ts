/** What a server says about itself, as plain objects. */

import type * as pb from "./generated/packcall/v1/service_pb.js";
import { Engine } from "./values/kinds.js";

const PARAMETER_KINDS = ["either", "positional", "keyword", "varPositional", "varKeyword"] as const;

export interface FunctionInfo {
  name: string;
  doc: string;
  /** Annotations and defaults are Python's, for people to read. A required parameter's `defaultText` is empty. */
  parameters: { name: string; kind: (typeof PARAMETER_KINDS)[number]; annotation: string; defaultText: string }[];
  returns: string;
}

export interface ServerInfo {
  runtime: string;
  version: string;
  protocolVersion: number;
  /** By the name of the setting, such as "max_call_bytes". */
  limits: Record<string, number>;
  engines: { engine: Engine; name: string; memoryBytes: number }[];
  hooks: { name: string; description: string; early: boolean; state: string }[];
  artifacts: { name: string; kind: string; sha256: string }[];
}

export interface ServerStatus {
  /** "starting", "serving" or "draining". */
  state: string;
  leases: number;
  refs: number;
  storedBytes: number;
  runningCalls: number;
  queuedCalls: number;
  streams: number;
  inflightBytes: number;
}

/** @internal */
export function functionInfo({ name, doc, parameters, returns }: pb.FunctionInfo): FunctionInfo {
  return {
    name,
    doc,
    parameters: parameters.map(({ name, kind, annotation, defaultText }) => ({
      name,
      kind: (PARAMETER_KINDS as Partial<typeof PARAMETER_KINDS>)[kind] ?? "either",
      annotation,
      defaultText,
    })),
    returns,
  };
}

/** @internal */
export function serverInfo(info: pb.GetInfoResponse): ServerInfo {
  return {
    runtime: info.runtime,
    version: info.version,
    protocolVersion: info.protocolVersion,
    limits: Object.fromEntries(Object.entries(info.limits).map(([name, limit]) => [name, Number(limit)])),
    engines: info.engines.map(({ engine, name, memoryBytes }) => ({
      engine: new Engine(engine?.kind ?? "", engine?.index),
      name,
      memoryBytes: Number(memoryBytes),
    })),
    hooks: info.hooks.map(({ name, description, early, state }) => ({ name, description, early, state })),
    artifacts: info.artifacts.map(({ name, kind, sha256 }) => ({ name, kind, sha256 })),
  };
}

/** @internal */
export function serverStatus(status: pb.GetStatusResponse): ServerStatus {
  return {
    state: status.state,
    leases: Number(status.leases),
    refs: Number(status.refs),
    storedBytes: Number(status.storedBytes),
    runningCalls: Number(status.runningCalls),
    queuedCalls: Number(status.queuedCalls),
    streams: Number(status.streams),
    inflightBytes: Number(status.inflightBytes),
  };
}
