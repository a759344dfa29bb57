// One turn through SQL alone: node turn.mjs CHAT TURN TEXT. The PG* variables name the server.
import pg from "pg";

const [chat, turn, text] = process.argv.slice(2);
const db = new pg.Client();
await db.connect();
const sql = async (query, ...values) => (await db.query(query, values)).rows;
// Stringify it yourself: pg would send a list of messages as a PostgreSQL array.
const message = (role, content) => JSON.stringify({ role, content });

await sql("SELECT turnlog.submit($1, $2, turn_id => $3)", chat, message("user", text), turn);

const [claim] = await sql("SELECT * FROM turnlog.claim('node', task_id => $1)", chat);
if (claim) {
  const [{ context }] = await sql("SELECT turnlog.context($1, 'openai_chat')", chat);
  const reply = message("assistant", `You said: ${context.messages.at(-1).content}`); // your model
  await sql("BEGIN");
  await sql("SELECT turnlog.append($1, $2, attempt => $3)", chat, reply, claim.attempt);
  await sql("SELECT turnlog.complete($1, $2, $3)", chat, claim.turn_id, claim.attempt);
  await sql("COMMIT");
}

console.table(await sql("SELECT role, content FROM turnlog.messages WHERE task_id = $1 ORDER BY position", chat));
await db.end();
