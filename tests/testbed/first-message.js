// The least that a program does to publish one message with the SDK, for the benchmark. It runs until it is killed.
'use strict'

const { sdk } = require('./streamr')

const { config, key, stream } = JSON.parse(process.env.FIRST_MESSAGE ?? '')
const client = new sdk.StreamrClient({ ...config, auth: { privateKey: key } })
client.publish({ id: stream, partition: 0 }, { type: 'text', text: 'hello' }).catch(console.error)
