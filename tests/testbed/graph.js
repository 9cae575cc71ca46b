// Answers the few queries that the SDK and Pombal send to The Graph about storage nodes. Any other gets an error.
// Each answer is folded from the chain's logs, so it is behind only if the URL asks for that, with `?behind=BLOCKS`.
'use strict'

const { once } = require('node:events')
const { createServer } = require('node:http')
const { json } = require('node:stream/consumers')
const { EventLog } = require('ethers')

/** @typedef {Record<'nodes' | 'streams' | 'storage', import('ethers').Contract>} Contracts */
/** @typedef {{ query: string, variables?: { provider?: string, after?: string, count?: number } }} Query */

/**
 * @param {Contracts} contracts
 * @param {number} block
 */
async function fold(contracts, block) {
    /** @type {(contract: import('ethers').Contract) => Promise<EventLog[]>} */
    const events = async (contract) => (await contract.queryFilter('*', 0, block)).filter((log) => log instanceof EventLog)

    /** @type {Map<string, { id: string, metadata: string, lastSeen: string }>} */
    const nodes = new Map()
    for (const { eventName, args } of await events(contracts.nodes)) {
        const id = String(args[0]).toLowerCase()
        if (eventName === 'NodeUpdated') nodes.set(id, { id, metadata: args.metadata, lastSeen: String(args.lastSeen) })
        if (eventName === 'NodeRemoved') nodes.delete(id)
    }

    /** @type {Map<string, { id: string, metadata: string }>} */
    const streams = new Map()
    for (const { eventName, args } of await events(contracts.streams)) {
        if (/^Stream(Created|Updated)$/.test(eventName)) streams.set(args[0], { id: args[0], metadata: args[1] })
        if (eventName === 'StreamDeleted') streams.delete(args[0])
    }

    const pairs = new Set()
    for (const { eventName, args } of await events(contracts.storage)) {
        if (eventName === 'Added') pairs.add(`${args[0]} ${args[1].toLowerCase()}`)
        if (eventName === 'Removed') pairs.delete(`${args[0]} ${args[1].toLowerCase()}`)
    }

    /** @type {(stream: string, node: string) => boolean} */
    const stores = (stream, node) => pairs.has(`${stream} ${node}`)
    return { nodes, streams, stores }
}

/**
 * @param {import('ethers').Provider} rpc
 * @param {Contracts} contracts
 * @param {Query} request
 * @param {number} behind
 */
async function answer(rpc, contracts, { query, variables }, behind) {
    const _meta = { block: { number: Math.max(0, (await rpc.getBlockNumber()) - behind) } }
    // Pombal passes its arguments as variables, and the SDK writes them into the query.
    const [, root, written] = /{\s*(\w+)\s*(?:\(\s*id:\s*"([^"]*)")?/.exec(query) ?? []
    const id = variables?.provider ?? written
    if (root === '_meta') return { _meta }

    const { nodes, streams, stores } = await fold(contracts, _meta.block.number)
    if (root === 'nodes') return { nodes: [...nodes.values()] }
    if (root === 'stream' && query.includes('storageNodes')) {
        const storageNodes = [...nodes.values()].filter((node) => stores(id, node.id))
        return { stream: streams.has(id) ? { ...streams.get(id), storageNodes } : null }
    }
    if (root === 'node') {
        const after = variables?.after ?? /id_gt:\s*"([^"]*)"/.exec(query)?.[1] ?? ''
        const storedStreams = [...streams.values()]
            .filter((stream) => stream.id > after && stores(stream.id, id))
            .sort((a, b) => (a.id < b.id ? -1 : 1))
            .slice(0, variables?.count ?? 1000)
        return { node: nodes.has(id) ? { ...nodes.get(id), storedStreams } : null, _meta }
    }
    throw new Error(`the local index answers only queries about storage nodes, not: ${query}`)
}

/**
 * @param {import('ethers').Provider} rpc
 * @param {Contracts} contracts
 * @param {number} port
 */
async function serveGraph(rpc, contracts, port) {
    const server = createServer(async (request, response) => {
        // Applications in the sandbox ask from a browser.
        response.setHeader('access-control-allow-origin', '*')
        response.setHeader('access-control-allow-headers', '*')
        if (request.method === 'OPTIONS') return response.writeHead(204).end()

        response.setHeader('content-type', 'application/json')
        try {
            const query = /** @type {Query} */ (await json(request))
            const behind = Number(new URL(request.url ?? '', 'http://localhost').searchParams.get('behind'))
            response.end(JSON.stringify({ data: await answer(rpc, contracts, query, behind) }))
        } catch (error) {
            response.end(JSON.stringify({ errors: [{ message: String(error) }] }))
        }
    })
    await once(server.listen(port, '127.0.0.1'), 'listening')
    return `http://127.0.0.1:${port}/`
}

module.exports = { serveGraph }
