// Messages as the Rust side sees them, and messages that the SDK's own publish would refuse to send.
'use strict'

const { randomUUID } = require('node:crypto')
const { sdk } = require('./streamr')
const { StreamMessage: WireMessage } = require('@streamr/trackerless-network')

/** @typedef {import('@streamr/sdk').StreamMessage} StreamMessage */

/** @param {StreamMessage} message */
function describe(message) {
    return {
        hex: Buffer.from(sdk.convertStreamMessageToBytes(message)).toString('hex'),
        timestamp: message.getTimestamp(),
        sequenceNumber: message.getSequenceNumber(),
        publisherId: message.getPublisherId(),
        msgChainId: message.getMsgChainId(),
        signatureType: message.signatureType,
    }
}

/** @param {import('@streamr/sdk').Message} message What the SDK hands to applications. Its typings omit the original. */
function describeDelivered(message) {
    return describe(Reflect.get(message, 'streamMessage'))
}

/** @param {string} hex */
function decode(hex) {
    return sdk.convertBytesToStreamMessage(Buffer.from(hex, 'hex'))
}

/**
 * Signs without asking the chain whether the signer may publish.
 * @param {{ key: string, stream: string, partition: number, content: unknown, publisher?: string, erc1271?: boolean }} draft
 *     `publisher` is who the message claims to be from; by default, the key's own address.
 */
async function sign({ key, stream, partition, content, publisher, erc1271 }) {
    const identity = sdk.EthereumKeyPairIdentity.fromPrivateKey(key)
    const messageId = new sdk.MessageID(
        /** @type {import('@streamr/sdk').StreamID} */ (stream),
        partition,
        Date.now(),
        0,
        /** @type {import('@streamr/sdk').UserID} */ (publisher ?? (await identity.getUserId())),
        randomUUID(),
    )
    const fields = {
        messageId,
        messageType: sdk.StreamMessageType.MESSAGE,
        content: Buffer.from(JSON.stringify(content)),
        contentType: sdk.ContentType.JSON,
        encryptionType: sdk.EncryptionType.NONE,
    }
    const type = erc1271 ? sdk.SignatureType.ERC_1271 : sdk.SignatureType.ECDSA_SECP256K1_EVM
    return new sdk.MessageSigner(identity).createSignedMessage(fields, type)
}

/**
 * Sends a message to the neighbours in one partition, whichever partition the message itself names.
 * @param {import('@streamr/sdk').StreamrClient} client
 * @param {StreamMessage} message
 * @param {number} partition
 */
async function sendVia(client, message, partition) {
    const part = /** @type {import('@streamr/sdk').StreamPartID} */ (`${message.getStreamId()}#${partition}`)
    await client.getNode().join(part, { minCount: 1, timeout: 30_000 })
    // The public broadcast routes by the message's own partition.
    const node = /** @type {import('@streamr/trackerless-network').NetworkNode} */ (await client.getNode().getNode())
    const delivery = node.stack.getContentDeliveryManager().getStreamPartDelivery(part)
    if (delivery === undefined) throw new Error(`not in ${part}`)
    delivery.broadcast(WireMessage.fromBinary(sdk.convertStreamMessageToBytes(message)))
}

module.exports = { describe, describeDelivered, decode, sign, sendVia }
