// Drives one wait through the official TypeScript SDK's client, and prints what it heard. Run by interop.py.
import { createRequire } from "node:module";

const require = createRequire(new URL("cache/", import.meta.url));
const { Client } = require("@modelcontextprotocol/client");
const { StdioClientTransport } = require("@modelcontextprotocol/client/stdio");

const { mode, server, start } = JSON.parse(process.argv[2]);
const client = new Client({ name: "interop", version: "1" }, { versionNegotiation: { mode } });
await client.connect(new StdioClientTransport(server));
const { tools } = await client.listTools();
const started = await client.callTool({ name: "wait_start", arguments: start });
const result = await client.callTool(
  { name: "wait_await", arguments: { wait_id: started.structuredContent.wait_id } },
  { onprogress: ({ message }) => console.log(JSON.stringify({ progress: message })) },
);
const revision = client.getNegotiatedProtocolVersion();
console.log(JSON.stringify({ tools: tools.length, revision, result: result.structuredContent }));
await client.close();
