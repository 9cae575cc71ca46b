// Runs unmodified Streamr nodes, with no chain, for tests/src/stock.rs.
'use strict'

const { randomBytes } = require('node:crypto')
const { EventEmitter, once } = require('node:events')
const { networkInterfaces } = require('node:os')
const { serve } = require('./operations')
const { clientConfig, newPeer, sdk } = require('./streamr')
const { sign } = require('./messages')
const { PeerDescriptor } = require('@streamr/dht')
const { NetworkStack, StreamMessage, streamPartIdToDataKey } = require('@streamr/trackerless-network')

/** @typedef {import('./streamr').Peer} Peer */

if (Object.keys(networkInterfaces()).some((name) => name !== 'lo')) {
    throw new Error('stock nodes run only where loopback is the sole interface; use scripts/isolated')
}

/** @type {{ stack: NetworkStack, received: string[], arrivals: EventEmitter }[]} */
const nodes = []
/** @type {{ client: import('@streamr/sdk').StreamrClient, received: unknown[] }[]} */
const clients = []

/** @param {Uint8Array} bytes */
const hex = (bytes) => Buffer.from(bytes).toString('hex')

/** @param {Peer} peer */
const descriptor = (peer) => ({ nodeId: Buffer.from(peer.nodeId, 'hex'), type: 0, websocket: peer.websocket })

/** The typings show only the part that the stack itself uses. @param {number} node */
const dht = (node) => /** @type {import('@streamr/dht').DhtNode} */ (nodes[node].stack.getControlLayerNode())

/** The arguments of each are spelled out by its caller. @type {Record<string, (args: any) => Promise<unknown>>} */
const operations = {
    /** @param {{ peer: Peer & { listensOn?: number }, entryPoint: Peer }} args */
    async start({ peer, entryPoint }) {
        const websocket = peer.websocket && { ...peer.websocket, port: peer.listensOn ?? peer.websocket.port }
        const port = websocket?.port
        const stack = new NetworkStack({
            layer0: {
                entryPoints: [descriptor(entryPoint)],
                peerDescriptor: descriptor({ ...peer, websocket }),
                region: 100,
                iceServers: [],
                webrtcAllowPrivateAddresses: true,
                websocketServerEnableTls: false,
                autoCertifierUrl: 'http://127.0.0.1:1',
                ...(port === undefined ? {} : { websocketHost: '127.0.0.1', websocketPortRange: { min: port, max: port } }),
            },
        })
        try {
            const starting = stack.start()
            // It listens on the port of its descriptor, and has read that by now. Others must dial the relay before it.
            Reflect.get(stack.getControlLayerNode(), 'options').peerDescriptor.websocket = peer.websocket
            await starting
        } catch (error) {
            // A stack that has not started cannot always be stopped.
            await stack.stop().catch(() => {})
            throw error
        }
        /** @type {string[]} */
        const received = []
        const arrivals = new EventEmitter()
        stack.getContentDeliveryManager().on('newMessage', (message) => {
            received.push(hex(StreamMessage.toBinary(message)))
            arrivals.emit('message')
        })
        return nodes.push({ stack, received, arrivals }) - 1
    },

    stop: ({ node }) => nodes[node].stack.stop(),

    join: ({ node, part }) => nodes[node].stack.joinStreamPart(part),

    /** Joins without reading the partition's list or getting on it, and so stays apart from those who do. */
    async joinThrough({ node, part, peers }) {
        nodes[node].stack.getContentDeliveryManager().setStreamPartEntryPoints(part, peers.map(descriptor))
        await nodes[node].stack.joinStreamPart(part)
    },

    leave: ({ node, part }) => nodes[node].stack.getContentDeliveryManager().leaveStreamPart(part),

    broadcast: ({ node, message }) => nodes[node].stack.broadcast(StreamMessage.fromBinary(Buffer.from(message, 'hex'))),

    received: async ({ node }) => nodes[node].received,

    /** Whether the message comes within ten seconds. */
    async arrives({ node, message }) {
        const signal = AbortSignal.timeout(10_000)
        while (!nodes[node].received.includes(message) && !signal.aborted) {
            await once(nodes[node].arrivals, 'message', { signal }).catch(() => {})
        }
        return nodes[node].received.includes(message)
    },

    neighbors: async ({ node, part }) => nodes[node].stack.getContentDeliveryManager().getNeighbors(part),

    connections: async ({ node }) => dht(node).getConnectionsView().getConnections().map((peer) => hex(peer.nodeId)),

    /** Dials the peer if need be. Nothing public makes a single call. */
    ping: ({ node, peer }) => Reflect.get(dht(node), 'createDhtNodeRpcRemote').call(dht(node), descriptor(peer)).ping(),

    async listed({ node, part }) {
        const entries = await dht(node).fetchDataFromDht(streamPartIdToDataKey(part))
        return entries.flatMap(({ data, deleted }) => (data && !deleted ? hex(PeerDescriptor.fromBinary(data.value).nodeId) : []))
    },

    /** The creators of the entries that the node itself holds. Nothing public tells. */
    async held({ node, part }) {
        /** @type {Iterable<import('@streamr/dht').DataEntry>} */
        const entries = Reflect.get(dht(node), 'localDataStore').values(streamPartIdToDataKey(part))
        return Array.from(entries, (entry) => hex(entry.creator))
    },

    /** The node's contacts in the partition's own table, from which it picks neighbours. */
    async contacts({ node, part }) {
        const { discoveryLayerNode } = Reflect.get(nodes[node].stack.getContentDeliveryManager(), 'streamParts').get(part)
        return discoveryLayerNode.getNeighbors().map((/** @type {PeerDescriptor} */ peer) => hex(peer.nodeId))
    },

    /** Lists the node in a partition without joining it, and returns the holders. */
    async store({ node, part }) {
        const value = PeerDescriptor.toBinary(dht(node).getLocalPeerDescriptor())
        const data = { typeUrl: 'type.googleapis.com/dht.PeerDescriptor', value }
        return (await dht(node).storeDataToDht(streamPartIdToDataKey(part), data)).map((peer) => hex(peer.nodeId))
    },

    key: async ({ part }) => streamPartIdToDataKey(part),

    /** An SDK client without a server. It checks signatures, and asks no chain about anything. */
    async newClient({ entryPoint, stream }) {
        const [nowhere, nobody] = ['http://127.0.0.1:1', `0x${'11'.repeat(20)}`]
        const registries = { streams: nobody, storage: nobody, nodes: nobody }
        const client = new sdk.StreamrClient({
            ...clientConfig({ chainId: 31337, rpcUrl: nowhere, graphUrl: nowhere, registries, entryPoint }, newPeer()),
            validation: { permissions: false, partitions: false },
            gapFill: false,
            encryption: { keys: { [stream]: { id: 'key', data: '22'.repeat(32) } } },
        })
        try {
            await client.connect()
        } catch (error) {
            await client.destroy()
            throw error
        }
        return clients.push({ client, received: [] }) - 1
    },

    async publish({ client, stream, partition, content }) {
        const message = await clients[client].client.publish({ id: stream, partition }, content)
        return hex(message.signature)
    },

    async subscribe({ client, stream, partition }) {
        await clients[client].client.subscribe({ id: stream, partition }, (it) => clients[client].received.push(it))
    },

    destroy: ({ client }) => clients[client].client.destroy(),

    delivered: async ({ client }) => clients[client].received,

    async sign({ stream, partition, content }) {
        return hex(sdk.convertStreamMessageToBytes(await sign({ key: `0x${hex(randomBytes(32))}`, stream, partition, content })))
    },
}

serve(operations)
