# One node, and no chain or entry point in reach: members form a cluster all the same.
domain: store.example.org
key: { existingSecret: provider }
persistence: { size: 1Gi }
resources: { requests: { cpu: 50m, memory: 256Mi } }
spread: { hosts: ScheduleAnyway }
settings:
  chain:
    network: custom
    chain_id: 31337
    rpc_urls: ["http://127.0.0.1:1"]
    stream_registry: "0x1111111111111111111111111111111111111111"
    storage_registry: "0x1111111111111111111111111111111111111111"
    node_registry: "0x1111111111111111111111111111111111111111"
  overlay:
    entry_points: [{ node_id: "eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee", url: "ws://127.0.0.1:1" }]
