# docs/kubernetes.md explains how these fit together.

# 1, 3 or 5. Before lowering it, remove the members that will go.
replicas: 3

# Required. Clients read from https://<domain>, and member N is https://<release>-N.<domain>.
domain: ""

key:
  # Required. A Secret with the provider's key. The chart never makes one: the key is the on-chain identity.
  existingSecret: ""
  entry: provider.key

image:
  # Build it from deploy/Dockerfile, and push it where your cluster can pull it.
  repository: pombal
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Goes into pombal.toml as it is. The chart sets the addresses, the paths and the peers.
settings:
  chain:
    network: polygon
  log:
    format: json

# For settings that are secrets, such as POMBAL_CHAIN__RPC_URLS or POMBAL_CHAIN__GRAPH_URL with an API key.
extraEnv: []

expose:
  # ingress or gateway: TLS ends there. loadBalancer: one address for each member, which ends TLS itself.
  # none: route to the Services yourself.
  kind: ingress
  annotations: {}
  ingressClassName: ""
  gatewayParentRefs: []

tls:
  # A Secret of type kubernetes.io/tls, for the domain and every member's name.
  existingSecret: ""
  certManager:
    enabled: false
    issuerRef:
      kind: ClusterIssuer
      name: ""

persistence:
  size: 100Gi
  storageClassName: ""

# memory.limit is three quarters of the container's limit, up to 1 GiB. For more, set settings.memory.limit.
resources:
  requests:
    cpu: 250m
    memory: 1Gi
  limits:
    memory: 1536Mi

# With DoNotSchedule, members that would share a host or a zone stay pending.
spread:
  hosts: DoNotSchedule
  zones: ScheduleAnyway

nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}

# Set runAsUser, runAsGroup and fsGroup to null where the platform assigns them.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532

disruptionBudget:
  enabled: true

networkPolicy:
  enabled: true
  # Who may reach the admin port, which asks for no credentials.
  adminFrom:
    - podSelector: {}
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  labels: {}
  # Where your staff read this manual. Alerts link to runbooks.md under it.
  docsUrl: docs

backup:
  enabled: false
  schedule: "17 3 * * *"
  keep: 7
  # How long the backups of an earlier, unrelated cluster stay in the claim.
  keepOther: 30d
  # Required if enabled. A claim on other disks than the members'.
  existingClaim: ""

# Stops the members, and runs a Job that restores the newest backup onto member 0's empty volume.
restore:
  enabled: false
  # Which one, if not the newest. Required if the claim has backups of several clusters.
  backup: ""
  # Claims with the data folders of former members. The erasures and blocks that they know are applied.
  erasureClaims: []

# Stops the members, and runs `pombal member recover` on this one's volume, after the loss of most others.
recover:
  enabled: false
  member: 0

clusterDomain: cluster.local
