// How the Rust harness talks to a script.
//
// Standard input is a socket, because Streamr's code logs to standard output. Each line on it, {"op": …, "args": …},
// is answered with one line, {"ok": …} or {"error": …}. The process ends when the socket closes.
'use strict'

const { Socket } = require('node:net')
const { createInterface } = require('node:readline')

/** @param {Record<string, (args: any) => Promise<unknown>>} operations */
async function serve(operations) {
    const socket = new Socket({ fd: 0, readable: true, writable: true })
    for await (const line of createInterface({ input: socket })) {
        const { op, args } = JSON.parse(line)
        const reply = await operations[op](args).then(
            (value) => ({ ok: value ?? null }),
            (error) => ({ error: String(error?.stack ?? error) }),
        )
        socket.write(`${JSON.stringify(reply)}\n`)
    }
    process.exit(0)
}

module.exports = { serve }
