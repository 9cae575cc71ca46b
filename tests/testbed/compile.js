// Compiles the testbed's contracts. The output is kept beside the packages, under the hash of the compiler's input.
'use strict'

const { createHash } = require('node:crypto')
const { once } = require('node:events')
const fs = require('node:fs')
const path = require('node:path')
const { Worker, isMainThread, workerData } = require('node:worker_threads')

const SOURCES = ['Channels.sol', 'Gate.sol', 'Multicall3.sol']

/**
 * @param {string} name
 * @returns {Promise<{ abi: import('ethers').InterfaceAbi, evm: Record<'bytecode' | 'deployedBytecode', { object: string }> }>}
 */
async function compiled(name) {
    const input = JSON.stringify({
        language: 'Solidity',
        sources: Object.fromEntries(SOURCES.map((source) => [source, { content: fs.readFileSync(path.join(__dirname, source), 'utf8') }])),
        settings: { outputSelection: { '*': { '*': ['abi', 'evm.bytecode.object', 'evm.deployedBytecode.object'] } } },
    })
    const hash = createHash('sha256').update(input).digest('hex')
    const file = path.join(__dirname, 'node_modules', '.cache', `solc-${hash}.json`)
    // In a thread, because the compiler takes seconds to load and this process has peers to answer.
    if (!fs.existsSync(file)) await once(new Worker(__filename, { workerData: { input, file } }), 'exit')
    return JSON.parse(fs.readFileSync(file, 'utf8'))[name]
}

/** @param {{ input: string, file: string }} job */
function compile({ input, file }) {
    // @ts-expect-error The package has no typings.
    const { contracts, errors } = JSON.parse(require('solc').compile(input))
    if (contracts === undefined) throw new Error(`the contracts do not compile: ${JSON.stringify(errors, null, 2)}`)
    // Several checkouts share the folder.
    const draft = `${file}.${process.pid}`
    fs.mkdirSync(path.dirname(file), { recursive: true })
    fs.writeFileSync(draft, JSON.stringify(Object.assign({}, ...Object.values(contracts))))
    fs.renameSync(draft, file)
}

if (!isMainThread) compile(workerData)

module.exports = { compiled }
