// Runs the registries' deployment, the index, the entry point and any number of SDK clients for the Rust harness.
'use strict'

const { browse } = require('./browser')
const { Chain } = require('./chain')
const { serveGraph } = require('./graph')
const { decode, describe, describeDelivered, sendVia, sign } = require('./messages')
const { serve } = require('./operations')
const { readPost, readSealed, writePost, writeSealed } = require('./pombo-formats')
const { clientConfig, newPeer, sdk } = require('./streamr')

/** @typedef {import('@streamr/sdk').StreamrClient} Client */

/** @type {Chain} */
let chain
/** @type {import('./streamr').Network} */
let network
/** @type {Client[]} */
const clients = []
/** What each client's subscriptions have delivered. @type {unknown[][]} */
const deliveries = []
/** What its last `listen` has, with each one's publisher. @type {{ publisher: string, content: unknown }[][]} */
const heard = []

/**
 * A client that has cached nothing and is its own entry point, so that it can learn of messages by HTTP alone.
 * @template T
 * @param {number | null} port
 * @param {(client: Client) => Promise<T>} use
 */
async function withLoneClient(port, use) {
    const peer = newPeer(port)
    const config = clientConfig({ ...network, entryPoint: peer }, peer)
    const client = new sdk.StreamrClient({ ...config, gapFillTimeout: 500, retryResendAfter: 500 })
    try {
        return await use(client)
    } finally {
        await client.destroy()
    }
}

/** @type {(user: string | null, permission: import('@streamr/sdk').StreamPermission) => import('@streamr/sdk').PermissionAssignment} */
const assignment = (user, permission) =>
    user === null ? { public: true, permissions: [permission] } : { userId: user, permissions: [permission] }

/** The arguments of each are spelled out by its caller in tests/src. @type {Record<string, (args: any) => Promise<unknown>>} */
const operations = {
    async start({ chainId, rpcUrl, graphPort, entryPointPort }) {
        chain = new Chain(rpcUrl, chainId)
        await chain.installMulticall()
        const contracts = await chain.deployRegistries()
        network = {
            chainId,
            rpcUrl,
            graphUrl: await serveGraph(chain.rpc, contracts, graphPort),
            registries: {
                streams: await contracts.streams.getAddress(),
                storage: await contracts.storage.getAddress(),
                nodes: await contracts.nodes.getAddress(),
            },
            entryPoint: { ...newPeer(entryPointPort), nodeId: 'ee'.repeat(20) },
        }
        await new sdk.StreamrClient(clientConfig(network, network.entryPoint)).connect()
        return [network.registries, network.entryPoint.nodeId]
    },

    async config() {
        return clientConfig(network, newPeer())
    },

    async newAccount() {
        const { privateKey, address } = await chain.newAccount()
        return { key: privateKey, address: address.toLowerCase() }
    },

    transactionCount: ({ address }) => chain.rpc.getTransactionCount(address),

    deployContractAccount: ({ signer }) => chain.deployContractAccount(signer),

    deploy: ({ key, name, args }) => chain.deployCompiled(key, name, args),

    transact: ({ key, to, signature, args }) => chain.transact(key, to, signature, args),

    transactAtOnce: ({ key, to, signature, calls }) => chain.transactAtOnce(key, to, signature, calls),

    rpc: ({ method, params }) => chain.rpc.send(method, params),

    async keepMining({ millis }) {
        setInterval(() => chain.rpc.send('evm_mine', []).catch(console.error), millis)
    },

    async newClient({ identity: { kind, key }, port }) {
        const identity =
            kind === 'MlDsa87' ? sdk.MLDSAKeyPairIdentity.generate()
            : kind === 'P256' ? sdk.ECDSAKeyPairIdentity.generate()
            : sdk.EthereumKeyPairIdentity.fromPrivateKey(key)
        const client = new sdk.StreamrClient({ ...clientConfig(network, newPeer(port)), auth: { identity } })
        return [clients.push(client) - 1, await client.getUserId()]
    },

    async createStream({ client, path, metadata }) {
        return (await clients[client].createStream({ ...metadata, id: path })).id
    },

    setMetadata: ({ client, stream, metadata }) => clients[client].setStreamMetadata(stream, metadata),

    grant: ({ client, stream, user, permission }) => clients[client].grantPermissions(stream, assignment(user, permission)),

    revoke: ({ client, stream, user, permission }) => clients[client].revokePermissions(stream, assignment(user, permission)),

    async addToStorageNode({ client, stream, provider, wait }) {
        await (await clients[client].getStream(stream)).addToStorageNode(provider, { wait })
    },

    async publish({ client, stream, partition, content, contract }) {
        const metadata = contract ? { erc1271Contract: contract } : {}
        return describeDelivered(await clients[client].publish({ id: stream, partition }, content, metadata))
    },

    async publishInAll({ client, stream, count }) {
        const publishing = Array.from({ length: count }, (_, partition) => clients[client].publish({ id: stream, partition }, {}))
        return (await Promise.all(publishing)).map(describeDelivered)
    },

    connect: ({ client }) => clients[client].connect(),

    async subscribe({ client, stream }) {
        const subscription = await clients[client].subscribe(stream, (content) => (deliveries[client] ??= []).push(content))
        await clients[client].getNode().join(subscription.streamPartId, { minCount: 1, timeout: 30_000 })
    },

    delivered: async ({ client }) => deliveries[client] ?? [],

    async listen({ client, stream, partition }) {
        heard[client] = []
        const rows = heard[client]
        /** @type {import('@streamr/sdk').MessageListener} */
        const note = (content, { publisherId }) => rows.push({ publisher: publisherId, content })
        const subscription = await clients[client].subscribe({ id: stream, partition }, note)
        await clients[client].getNode().join(subscription.streamPartId, { minCount: 1, timeout: 30_000 })
    },

    /** Takes the oldest that `listen` has delivered, if there is one, and decodes it. */
    async nextPombo({ client, password, key }) {
        const row = heard[client]?.shift()
        return row && (key ? readSealed({ key, ...row }) : readPost({ password, ...row }))
    },

    async sendPombo({ client, stream, partition, ...args }) {
        const { key, content } = args.to ? writeSealed(args) : writePost(args)
        await sendVia(clients[client], await sign({ key, stream, partition, content }), partition)
    },

    browse: (args) => browse({ ...args, config: clientConfig(network, newPeer()) }),

    async inject({ client, draft, via }) {
        const message = await sign(draft)
        await sendVia(clients[client], message, via)
        return describe(message)
    },

    validationRate: ({ hex, millis }) =>
        withLoneClient(null, async (client) => {
            // The SDK does not export its validator, so borrow the one that a client checks resends with.
            const validator = Reflect.get(client, 'resends').messagePipelineFactory.signatureValidator
            const message = decode(hex)
            // The first call loads its libraries.
            await validator.assertSignatureIsValid(message)
            const start = performance.now()
            let count = 0
            for (; performance.now() - start < millis; count++) await validator.assertSignatureIsValid(message)
            return (1000 * count) / (performance.now() - start)
        }),

    registeredUrls: ({ provider }) =>
        withLoneClient(null, async (client) => (await client.getStorageNodeMetadata(provider)).urls),

    resend: ({ stream, partition, options }) =>
        withLoneClient(null, async (client) => {
            const messages = []
            for await (const message of await client.resend({ id: stream, partition }, options)) {
                messages.push(describeDelivered(message))
            }
            return messages
        }),

    tryResend: ({ stream, partition, options }) =>
        withLoneClient(null, async (client) => {
            const messages = []
            try {
                const resent = await client.resend({ id: stream, partition }, options)
                for await (const message of resent) messages.push(describeDelivered(message))
            } catch (error) {
                return { Err: String(error) }
            }
            return { Ok: messages }
        }),

    fillGap: ({ before, after, port }) =>
        withLoneClient(port, async (client) => {
            const [first, last] = [decode(before), decode(after)]
            const subscription = await client.subscribe(first.getStreamPartID())
            // A node delivers its own broadcasts to its subscriptions, and this one has nobody else to tell.
            await client.getNode().broadcast(first)
            await client.getNode().broadcast(last)
            const messages = []
            for await (const message of subscription) {
                messages.push(describeDelivered(message))
                if (messages.at(-1)?.hex === after) break
            }
            return messages
        }),
}

serve(operations)
