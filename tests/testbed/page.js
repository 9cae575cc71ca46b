// Runs in Chromium: publishes with the SDK, then reads the message back from the provider as Pombo's web app does.
'use strict'

/**
 * @typedef {{ stream: string, content: unknown, gate: string | null }} Errand
 * @typedef {{ config: import('@streamr/sdk').StreamrClientConfig, key: string, url: string, errands: Errand[] }} Job
 * @typedef {{ StreamrClient: typeof import('@streamr/sdk').StreamrClient, ethers: typeof import('ethers') }} Bundles
 */

const bundles = /** @type {Bundles} */ (/** @type {unknown} */ (globalThis))

/**
 * @param {string} key
 * @param {string} stream
 * @param {string} query In sorted order.
 */
async function signedHeaders(key, stream, query) {
    const wallet = new bundles.ethers.Wallet(key)
    const [issuedAt, nonce] = [String(Date.now()), crypto.randomUUID()]
    const signature = await wallet.signMessage(['pombo-storage-node', 'read', stream, 0, issuedAt, nonce, 'last', query].join('\n'))
    return { 'x-pombo-user': wallet.address, 'x-pombo-issued-at': issuedAt, 'x-pombo-nonce': nonce, 'x-pombo-signature': signature }
}

/**
 * Signs only after a 401.
 * @param {Job} job
 * @param {string} stream
 */
async function readBack({ url, key }, stream) {
    const query = 'count=1'
    const address = `${url}/streams/${encodeURIComponent(stream)}/data/partitions/0/last?${query}`
    for (let attempt = 0; attempt < 100; attempt++) {
        const unsigned = await fetch(address)
        const answer = unsigned.status === 401 ? await fetch(address, { headers: await signedHeaders(key, stream, query) }) : unsigned
        if (!answer.ok) throw new Error(`${address}: ${answer.status} ${await answer.text()}`)
        const [row] = /** @type {unknown[]} */ (await answer.json())
        if (row !== undefined) return { unsignedStatus: unsigned.status, row }
        await new Promise((resolve) => setTimeout(resolve, 200))
    }
    throw new Error(`${address} stays empty`)
}

async function runErrands() {
    const job = /** @type {Job} */ (await (await fetch('/job')).json())
    Object.assign(job.config.network?.controlLayer?.peerDescriptor ?? {}, { type: 'browser' })
    const client = new bundles.StreamrClient({ ...job.config, auth: { privateKey: job.key } })
    const outcomes = []
    for (const { stream, content, gate } of job.errands) {
        const { signature } = await client.publish({ id: stream, partition: 0 }, content, gate ? { erc1271Contract: gate } : {})
        outcomes.push({ signature: bundles.ethers.hexlify(signature).slice(2), ...(await readBack(job, stream)) })
    }
    return outcomes
}

runErrands()
    .then((ok) => ({ ok }), (error) => ({ error: String(error?.stack ?? error) }))
    .then((report) => fetch('/report', { method: 'POST', body: JSON.stringify(report) }))
