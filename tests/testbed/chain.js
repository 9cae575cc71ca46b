// The local chain: Streamr's real registries, Multicall3, funded accounts, a contract account and gates.
'use strict'

const contracts = require('contracts-bytecode')
const { setTimeout: sleep } = require('node:timers/promises')
const { Contract, ContractFactory, FeeData, JsonRpcProvider, Wallet, ZeroAddress, id, parseEther, toQuantity } = require('ethers')
const { compiled } = require('./compile')

const MULTICALL = '0xcA11bde05977b3631167028862bE2a173976CA11'
const BLOCK_GAS = 1_000_000_000
const TRANSACTION_GAS_MAX = 16_000_000

class Chain {
    #accounts = 0

    /**
     * @param {string} url
     * @param {number} chainId
     */
    constructor(url, chainId) {
        // A cached answer would hand out one nonce twice.
        const prompt = { cacheTimeout: -1, pollingInterval: 50, batchStallTime: 0 }
        this.rpc = new JsonRpcProvider(url, chainId, { staticNetwork: true, ...prompt })
        // anvil suggests the tip that was last paid, so senders that add a margin would raise it without end.
        this.rpc.getFeeData = async () => new FeeData(null, 100_000_000_000n, 1_000_000_000n)
    }

    /** A funded account. Keys follow a fixed sequence, so addresses are the same in every run. */
    async newAccount() {
        const wallet = new Wallet(id(`pombal testbed account ${this.#accounts++}`), this.rpc)
        await this.rpc.send('anvil_setBalance', [wallet.address, toQuantity(parseEther('1000'))])
        return wallet
    }

    /** Puts it at the address that it has on Polygon. */
    async installMulticall() {
        const { evm } = await compiled('Multicall3')
        await this.rpc.send('anvil_setCode', [MULTICALL, `0x${evm.deployedBytecode.object}`])
    }

    async deployRegistries() {
        const owner = await this.newAccount()
        /** @type {(abi: import('ethers').InterfaceAbi, code: string, ...args: unknown[]) => Promise<Contract>} */
        const deploy = async (abi, code, ...args) => {
            const contract = new Contract(await this.#deploy(owner, code), abi, owner)
            await this.#mined(await contract.initialize(...args))
            return contract
        }
        const nodes = await deploy(contracts.nodeRegistryABI, contracts.nodeRegistryBytecode, owner, false, [], [])
        const streams = await deploy(
            contracts.streamRegistryABI, contracts.streamRegistryBytecode, ZeroAddress, ZeroAddress)
        const storage = await deploy(
            contracts.streamStorageRegistryABI, contracts.streamStorageRegistryBytecode, streams, nodes, ZeroAddress)
        return { nodes, streams, storage }
    }

    /**
     * Deploys an ERC-1271 account that accepts one signer.
     * @param {string} signer
     */
    async deployContractAccount(signer) {
        // Call data of isValidSignature(bytes32, bytes): the hash is at 4, r at 100, s at 132 and v at 164.
        const runtime = [
            '600435600052', //               memory[0] = hash
            '60a43560001a602052', //         memory[32] = v
            '60406064604037', //             memory[64] = r, s
            '602060806080600060015afa50', // memory[128] = ecrecover(memory[0..128])
            `60805173${signer.slice(2)}14`, // 1 if that is the signer, otherwise 0
            '631626ba7e0260e01b', //         times the magic value, aligned left
            '60005260206000f3', //           return it
        ].join('')
        const returnRuntime = `60${(runtime.length / 2).toString(16)}80600b6000396000f3`
        return this.#deploy(await this.newAccount(), `0x${returnRuntime}${runtime}`)
    }

    /**
     * Deploys one of the testbed's own contracts.
     * @param {string} key
     * @param {string} name
     * @param {unknown[]} args
     */
    async deployCompiled(key, name, args) {
        const { abi, evm } = await compiled(name)
        const { data } = await new ContractFactory(abi, evm.bytecode).getDeployTransaction(...args)
        return this.#deploy(new Wallet(key, this.rpc), data)
    }

    /**
     * Returns once the transaction is in a block.
     * @param {string} key
     * @param {string} to
     * @param {string} signature Such as `mint(address,uint256)`.
     * @param {unknown[]} args
     */
    async transact(key, to, signature, args) {
        const contract = new Contract(to, [`function ${signature}`], new Wallet(key, this.rpc))
        await this.#mined(await contract.getFunction(signature)(...args))
    }

    /**
     * Sends one transaction for each list of arguments, and mines them all in one block.
     * @param {string} key
     * @param {string} to
     * @param {string} signature
     * @param {unknown[][]} calls
     */
    async transactAtOnce(key, to, signature, calls) {
        const sender = new Wallet(key, this.rpc)
        const method = new Contract(to, [`function ${signature}`], sender).getFunction(signature)
        const [nonce, { maxFeePerGas }] = await Promise.all([sender.getNonce(), this.rpc.getFeeData()])
        const fees = { gasLimit: Math.min(TRANSACTION_GAS_MAX, Math.floor(BLOCK_GAS / calls.length)), maxFeePerGas, maxPriorityFeePerGas: 1 }
        await this.rpc.send('evm_setAutomine', [false])
        const sent = await Promise.all(calls.map((args, index) => method(...args, { ...fees, nonce: nonce + index })))
        await this.rpc.send('evm_mine', [])
        await this.rpc.send('evm_setAutomine', [true])
        /** @type {{ status: string }[]} */
        const receipts = await this.rpc.send('eth_getBlockReceipts', ['latest'])
        const succeeded = receipts.filter(({ status }) => status === '0x1').length
        if (succeeded !== sent.length) throw new Error(`${succeeded} of ${sent.length} transactions succeeded in the block`)
    }

    /**
     * @param {Wallet} sender
     * @param {string} code
     */
    async #deploy(sender, code) {
        const contract = await new ContractFactory([], code, sender).deploy()
        await this.#mined(/** @type {{ hash: string }} */ (contract.deploymentTransaction()))
        return (await contract.getAddress()).toLowerCase()
    }

    /**
     * ethers' own wait looks again only at each new block, and here no block follows unless we send something.
     * @param {{ hash: string }} transaction
     */
    async #mined({ hash }) {
        let receipt
        while ((receipt = await this.rpc.getTransactionReceipt(hash)) === null) await sleep(5)
        if (receipt.status !== 1) throw new Error(`transaction ${hash} was reverted`)
    }
}

module.exports = { Chain }
