// Loads the unmodified Streamr SDK so that it works offline, and configures it for the local network.
'use strict'

const { randomBytes } = require('node:crypto')
const net = require('node:net')

// The SDK starts this logger without the callback that every prebuilt release of the library demands.
require('node-datachannel').initLogger = () => {}

// The SDK listens on every interface, with no setting to stop it, and the sandbox runs on a developer's own machine.
const listen = net.Server.prototype.listen
/** @type {(this: net.Server, ...args: any[]) => net.Server} */
net.Server.prototype.listen = function (...args) {
    return Reflect.apply(listen, this, args.map((arg) => (arg === '0.0.0.0' ? '127.0.0.1' : arg)))
}

const sdk = require('@streamr/sdk')

/**
 * @typedef {{ nodeId: string, websocket?: { host: string, port: number, tls: boolean } }} Peer
 * @typedef {{ streams: string, storage: string, nodes: string }} Registries
 * @typedef {{ chainId: number, rpcUrl: string, graphUrl: string, registries: Registries, entryPoint: Peer }} Network
 */

/**
 * A new peer. Without a port it has no server of its own, like a browser.
 * @param {number | null} [port]
 * @returns {Peer}
 */
function newPeer(port) {
    const nodeId = randomBytes(20).toString('hex')
    return port ? { nodeId, websocket: { host: '127.0.0.1', port, tls: false } } : { nodeId }
}

/**
 * Replaces every default that would reach beyond loopback.
 * @param {Network} network
 * @param {Peer} peer Always given: without it the SDK asks public CDNs for its region.
 * @returns {import('@streamr/sdk').StreamrClientConfig}
 */
function clientConfig(network, peer) {
    return {
        environment: 'dev2',
        metrics: false,
        contracts: {
            ethereumNetwork: { chainId: network.chainId },
            rpcs: [{ url: network.rpcUrl }],
            rpcQuorum: 1,
            pollInterval: 250,
            theGraphUrl: network.graphUrl,
            streamRegistryChainAddress: network.registries.streams,
            streamStorageRegistryChainAddress: network.registries.storage,
            storageNodeRegistryChainAddress: network.registries.nodes,
        },
        network: {
            controlLayer: {
                peerDescriptor: peer,
                entryPoints: [network.entryPoint],
                entryPointDiscovery: { enabled: false },
                iceServers: [],
                webrtcAllowPrivateAddresses: true,
                websocketPortRange: null,
                websocketServerEnableTls: false,
                autoCertifierUrl: 'http://127.0.0.1:1',
            },
        },
    }
}

module.exports = { sdk, newPeer, clientConfig }
