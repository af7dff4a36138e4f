// Runs a query on GitHub's GraphQL schema, with each of some answers as its data. Run by interop.py.
// An answer that fits the query and the schema comes back unchanged; a query that does not fit gives only errors.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const require = createRequire(new URL("cache/", import.meta.url));
const { buildClientSchema, graphqlSync } = require("graphql");
const schema = buildClientSchema(require("./node_modules/@octokit/graphql-schema/schema.json"));

const { query, cases } = JSON.parse(readFileSync(0, "utf8"));
const run = ({ variables, data }) => graphqlSync({ schema, source: query, variableValues: variables, rootValue: data });
console.log(JSON.stringify(cases.map(run)));
