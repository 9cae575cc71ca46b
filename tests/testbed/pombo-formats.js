// A second reading of Pombo's message formats, with Node's own cryptography, to check the Rust client against.
'use strict'

const crypto = require('node:crypto')
const { SigningKey, Wallet, computeAddress, getBytes, id: keccakOfText, recoverAddress } = require('ethers')

/** @typedef {Record<string, unknown>} Fields */

/** @param {Buffer} key @param {Buffer} iv @param {Fields} fields */
function encrypt(key, iv, fields) {
    const cipher = crypto.createCipheriv('aes-256-gcm', key, iv)
    return Buffer.concat([cipher.update(JSON.stringify(fields)), cipher.final(), cipher.getAuthTag()])
}

/** @param {Buffer} key @param {Buffer} iv @param {Buffer} bytes @returns {any} */
function decrypt(key, iv, bytes) {
    const cipher = crypto.createDecipheriv('aes-256-gcm', key, iv).setAuthTag(bytes.subarray(-16))
    return JSON.parse(Buffer.concat([cipher.update(bytes.subarray(0, -16)), cipher.final()]).toString())
}

/** @param {string} password @param {Buffer} salt */
const passwordKey = (password, salt) => crypto.pbkdf2Sync(password, salt, 310_000, 32, 'sha256')

/** @param {string} own A private key. @param {string} other A public key. */
function sealKey(own, other) {
    const x = getBytes(new SigningKey(own).computeSharedSecret(other)).subarray(1, 33)
    return Buffer.from(crypto.hkdfSync('sha256', x, 'pombo-dm-sealed-v2', 'aes-256-gcm', 32))
}

/** @param {string} key */
const addressOf = (key) => computeAddress(key).toLowerCase()
/** @param {string} key @param {string} text */
const sign = (key, text) => new SigningKey(key).sign(keccakOfText(text)).serialized
/** @param {string} signature @param {string} text */
const signer = (signature, text) => recoverAddress(keccakOfText(text), signature).toLowerCase()

/**
 * A channel message under a new pseudonym.
 * @param {{ key: string, message: Fields, password?: string | null }} args
 */
function writePost({ key, message, password }) {
    const pseudonym = Wallet.createRandom().privateKey
    const fields = { ...message, proof: sign(key, `POMBO_PUB_V1|${addressOf(pseudonym)}`) }
    if (!password) return { key: pseudonym, content: fields }
    const [salt, iv] = [crypto.randomBytes(16), crypto.randomBytes(12)]
    return { key: pseudonym, content: Buffer.concat([salt, iv, encrypt(passwordKey(password, salt), iv, fields)]).toString('base64') }
}

/** @param {{ publisher: string, content: any, password?: string | null }} args */
function readPost({ publisher, content, password }) {
    const bytes = password ? Buffer.from(content, 'base64') : null
    const { proof, ...message } =
        bytes && password ? decrypt(passwordKey(password, bytes.subarray(0, 16)), bytes.subarray(16, 28), bytes.subarray(28)) : content
    return { author: proof ? signer(proof, `POMBO_PUB_V1|${publisher}`) : publisher, message }
}

/** @param {{ key: string, message: Fields, to: string }} args `to` is the recipient's public key. */
function writeSealed({ key, message, to }) {
    const ephemeral = Wallet.createRandom().privateKey
    const [epk, iv] = [SigningKey.computePublicKey(ephemeral, true), crypto.randomBytes(12)]
    const ct = encrypt(sealKey(ephemeral, to), iv, { ...message, p: sign(key, `POMBO_DM_BIND_V2|${addressOf(to)}|${epk}`) })
    return { key: ephemeral, content: { v: 2, epk, ct: ct.toString('base64'), iv: iv.toString('base64'), e: 'aes-256-gcm' } }
}

/** @param {{ key: string, content: any }} args */
function readSealed({ key, content: { epk, iv, ct } }) {
    const { p, ...message } = decrypt(sealKey(key, epk), Buffer.from(iv, 'base64'), Buffer.from(ct, 'base64'))
    return { author: signer(p, `POMBO_DM_BIND_V2|${addressOf(key)}|${epk}`), message }
}

module.exports = { readPost, readSealed, writePost, writeSealed }
