# docs/kubernetes.md explains how these fit together.

# 1, 3 or 5. Before lowering it, remove the members that will go.
replicas: 3

# Required. Clients read from https://<domain>, and member N is https://<release>-N.<domain>.
domain: ""

key:
  # Required. A Secret with the provider's key. The chart never makes one: the key is the on-chain identity.
  existingSecret: ""
  entry: provider.key

# A Secret for cluster.secret_file. Without it, the members' mutual TLS is derived from the provider's key.
# Members with different secrets cannot reach each other, so set this when you install.
clusterSecret:
  existingSecret: ""
  entry: cluster.secret

image:
  # Build it from deploy/Dockerfile, and push it where your cluster can pull it.
  repository: pombal
  # The chart's appVersion, if empty.
  tag: ""
  # Like sha256:0123…. It pins the image, whatever the tag points at.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Goes into pombal.toml as it is. The chart sets the addresses, the paths and the peers.
settings:
  chain:
    network: polygon
  log:
    format: json

# The credentials of settings.bucket: a Secret whose keys are variables such as AWS_ACCESS_KEY_ID. For a workload identity
# leave it empty, and set serviceAccount.annotations.
bucket:
  existingSecret: ""

# For settings that are secrets, such as POMBAL_CHAIN__RPC_URLS or POMBAL_CHAIN__GRAPH_URL with an API key.
extraEnv: []
# For every pod, as for a file that settings.overlay.ca_file names.
extraVolumes: []
extraVolumeMounts: []

expose:
  # ingress or gateway: TLS ends there. loadBalancer: one address for each member, which ends TLS itself.
  # none: route to the Services yourself.
  kind: ingress
  annotations: {}
  ingressClassName: ""
  gatewayParentRefs: []
  # Makes a ClientTrafficPolicy for each of gatewayParentRefs, which keeps %2F in paths. Envoy Gateway needs it.
  envoyGateway: false
  # More names for the ready members, such as the URLs of a node that this provider replaces.
  extraHosts: []

# Of every Service. SingleStack suits a load balancer that cannot have both IPv4 and IPv6.
ipFamilyPolicy: PreferDualStack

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
# On every object and pod.
commonLabels: {}

# The chart makes one if create is true or there are annotations. Otherwise pods use the named one, or the default.
serviceAccount:
  create: false
  name: ""
  annotations: {}

# An upgrade that would restart a member while another is unready is refused, unless this is true.
restartWhileUnready: false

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
  # One of these two is required if enabled: a claim on other disks than the members', or a URL like s3://name/backups.
  existingClaim: ""
  url: ""

# Stops the members, and runs a Job that restores the newest backup onto member 0's empty volume.
restore:
  enabled: false
  # The continuous backup in settings.bucket, and not one that backup.enabled has made.
  fromBucket: false
  # Which one, if not the newest. Required if the claim has backups of several clusters.
  backup: ""
  # Claims with the data folders of former members. The erasures and blocks that they know are applied.
  erasureClaims: []

# Stops the members, and runs `pombal member recover` on this one's volume, after the loss of most others.
recover:
  enabled: false
  member: 0

clusterDomain: cluster.local
