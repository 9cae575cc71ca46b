// Serves a page with the SDK's browser build, opens it in headless Chromium, and returns what the page reports.
'use strict'

const { spawn } = require('node:child_process')
const { X509Certificate, createHash } = require('node:crypto')
const { once } = require('node:events')
const { mkdtempSync, readFileSync } = require('node:fs')
const { createServer } = require('node:http')
const { homedir } = require('node:os')
const { join } = require('node:path')
const { json } = require('node:stream/consumers')

const SCRIPTS = {
    '/sdk.js': 'node_modules/@streamr/sdk/dist/exports-umd.min.js',
    '/ethers.js': 'node_modules/ethers/dist/ethers.umd.min.js',
    '/page.js': 'page.js',
}

const FLAGS = [
    '--headless', '--no-sandbox', '--disable-gpu', '--disable-quic', '--no-first-run', '--no-proxy-server',
    '--disable-background-networking', '--disable-component-update', '--disable-sync', '--enable-logging=stderr',
]

/** How Chromium names a key that it is to trust. @param {string} file */
function keyPin(file) {
    const key = new X509Certificate(readFileSync(file)).publicKey.export({ type: 'spki', format: 'der' })
    return createHash('sha256').update(key).digest('base64')
}

/**
 * @param {{ certificates: string[] }} job The rest of it is for page.js. Only these certificates' keys are trusted.
 */
async function browse(job) {
    const server = createServer(async (request, response) => {
        const script = Object.entries(SCRIPTS).find(([path]) => path === request.url)?.[1]
        if (script !== undefined) {
            response.setHeader('content-type', 'text/javascript; charset=utf-8').end(readFileSync(join(__dirname, script)))
        } else if (request.url === '/job') {
            response.end(JSON.stringify(job))
        } else if (request.url === '/report') {
            server.emit('report', await json(request))
            response.end()
        } else {
            const tags = Object.keys(SCRIPTS).map((path) => `<script src="${path}"></script>`)
            response.setHeader('content-type', 'text/html').end(`<!doctype html>${tags.join('')}`)
        }
    })
    await once(server.listen(0, '127.0.0.1'), 'listening')
    const { port } = /** @type {import('node:net').AddressInfo} */ (server.address())
    const profile = `--user-data-dir=${mkdtempSync(join(homedir(), 'chromium-'))}`
    const trust = `--ignore-certificate-errors-spki-list=${job.certificates.map(keyPin).join()}`
    const command = ['--pdeathsig', 'KILL', '--', 'chromium', ...FLAGS, profile, trust, `http://127.0.0.1:${port}/`]
    const chromium = spawn('setpriv', command, { stdio: ['ignore', 'inherit', 'inherit'] })
    const exit = once(chromium, 'exit')
    try {
        const [report] = await Promise.race([once(server, 'report'), exit.then(() => [{ error: 'Chromium has exited' }])])
        if (report.error) throw new Error(report.error)
        return report.ok
    } finally {
        chromium.kill()
        await exit
        server.close()
    }
}

module.exports = { browse }
