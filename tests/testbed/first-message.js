// The least that a program does to publish one message with the SDK, for the benchmark. It runs until it is killed.
'use strict'

const { sdk } = require('./streamr')

const { config, key, stream } = JSON.parse(process.env.FIRST_MESSAGE ?? '')
new sdk.StreamrClient({ ...config, auth: { privateKey: key } }).publish(stream, { type: 'text', text: 'hello' }).catch(console.error)
