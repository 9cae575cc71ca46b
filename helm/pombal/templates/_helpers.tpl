{{/* Short enough for the suffixes that Kubernetes adds to a StatefulSet's and a CronJob's names. */}}
{{- define "pombal.name" -}}
{{ .Release.Name | trunc 44 | trimSuffix "-" }}
{{- end }}

{{- define "pombal.release" -}}
app.kubernetes.io/name: pombal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pombal.members" -}}
{{ include "pombal.release" . }}
app.kubernetes.io/component: member
{{- end }}

{{- define "pombal.labels" -}}
{{- $own := dict "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service "helm.sh/chart" (printf "%s-%s" .Chart.Name .Chart.Version) -}}
{{ merge (include "pombal.release" . | fromYaml) $own (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes the chart and a component's name. Without the versions, which would restart pods that have not changed. */}}
{{- define "pombal.podLabels" -}}
{{ merge (include "pombal.release" (first .) | fromYaml) (dict "app.kubernetes.io/component" (last .)) ((first .).Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* What follows a pod's name in its cluster.advertise. */}}
{{- define "pombal.peerSuffix" -}}
{{ include "pombal.name" . }}-peers.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:7400
{{- end }}

{{/* Each public Service, with the host names that lead to it. The first is its own. */}}
{{- define "pombal.routes" -}}
{{- $name := include "pombal.name" . }}
{{ quote $name }}: {{ prepend (.Values.expose.extraHosts | default list) .Values.domain | uniq | toJson }}
{{- range until (int .Values.replicas) }}
{{ $name }}-{{ . }}: [{{ $name }}-{{ . }}.{{ $.Values.domain }}]
{{- end }}
{{- end }}

{{/* Every public host name, as JSON. */}}
{{- define "pombal.hosts" -}}
{{- $all := list }}
{{- range include "pombal.routes" . | fromYaml }}
{{- $all = concat $all . }}
{{- end }}
{{- $all | sortAlpha | toJson }}
{{- end }}

{{- define "pombal.makesServiceAccount" -}}
{{ if or (.Values.serviceAccount).create (.Values.serviceAccount).annotations }}true{{ end }}
{{- end }}

{{/* Empty for the namespace's default one. */}}
{{- define "pombal.serviceAccount" -}}
{{ (.Values.serviceAccount).name | default (ternary (include "pombal.name" .) "" (not (empty (include "pombal.makesServiceAccount" .)))) }}
{{- end }}

{{- define "pombal.endsTls" -}}
{{ if eq .Values.expose.kind "loadBalancer" }}true{{ end }}
{{- end }}

{{- define "pombal.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (ternary (printf "%s-tls" (include "pombal.name" .)) "" .Values.tls.certManager.enabled) }}
{{- end }}

{{/* One line for each setting. Not toToml, which writes every number as a fraction. */}}
{{- define "pombal.value" -}}
{{- if kindIs "map" . -}}
{ {{ range $index, $key := keys . | sortAlpha }}{{ if $index }}, {{ end }}{{ $key }} = {{ include "pombal.value" (get $ $key) }}{{ end }} }
{{- else if kindIs "slice" . -}}
[{{ range $index, $item := . }}{{ if $index }}, {{ end }}{{ include "pombal.value" $item }}{{ end }}]
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}

{{/* All but the peers, so that a change in their number restarts nobody. */}}
{{- define "pombal.settings" -}}
data_dir = "/var/lib/pombal/data"
provider.key_file = "/etc/pombal/key/provider.key"
admin.listen = "[::]:7401"
cluster.listen = "[::]:7400"
api.listen = "[::]:8080"
api.shared_url = "https://{{ .Values.domain }}"
{{- if include "pombal.endsTls" . }}
api.tls_cert = "/etc/pombal/tls/tls.crt"
api.tls_key = "/etc/pombal/tls/tls.key"
{{- end }}
{{- if (.Values.clusterSecret).existingSecret }}
cluster.secret_file = "/etc/pombal/cluster/cluster.secret"
{{- end }}
{{- range $section, $keys := .Values.settings }}
{{- range $key, $value := $keys }}
{{ $section }}.{{ $key }} = {{ include "pombal.value" $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every pod has. It meets the restricted profile. */}}
{{- define "pombal.pod" -}}
automountServiceAccountToken: false
{{- with include "pombal.serviceAccount" . }}
serviceAccountName: {{ quote . }}
{{- end }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
  {{- with .Values.podSecurityContext }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "pombal.volumes" -}}
- name: settings
  configMap: { name: {{ include "pombal.name" . }} }
- name: key
  secret:
    secretName: {{ .Values.key.existingSecret | quote }}
    defaultMode: 288 # 0440
    items: [{ key: {{ .Values.key.entry | quote }}, path: provider.key }]
{{- if (.Values.clusterSecret).existingSecret }}
- name: cluster-secret
  secret:
    secretName: {{ (.Values.clusterSecret).existingSecret | quote }}
    defaultMode: 288
    items: [{ key: {{ (.Values.clusterSecret).entry | default "cluster.secret" | quote }}, path: cluster.secret }]
{{- end }}
- name: tmp
  emptyDir: {}
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes the chart and a member's pod name. It ends in the list of mounts, so that more can follow. */}}
{{- define "pombal.container" -}}
{{- $ := first . }}
{{- $pod := last . -}}
name: pombal
image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}{{ with $.Values.image.digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ $.Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
env:
  - name: POD_NAME
    valueFrom: { fieldRef: { fieldPath: metadata.name } }
  - name: POMBAL_CONFIG
    value: /etc/pombal/settings/pombal.toml
  - name: POMBAL_API__PUBLIC_URL
    value: https://{{ $pod }}.{{ $.Values.domain }}
  - name: POMBAL_CLUSTER__ADVERTISE
    value: {{ $pod }}.{{ include "pombal.peerSuffix" $ }}
  - name: POMBAL_IDLE_WHEN_REMOVED
    value: "true"
  {{- with $.Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with ($.Values.bucket).existingSecret }}
envFrom: [{ secretRef: { name: {{ quote . }} } }]
{{- end }}
volumeMounts:
  - { name: settings, mountPath: /etc/pombal/settings, readOnly: true }
  - { name: key, mountPath: /etc/pombal/key, readOnly: true }
  {{- if ($.Values.clusterSecret).existingSecret }}
  - { name: cluster-secret, mountPath: /etc/pombal/cluster, readOnly: true }
  {{- end }}
  - { name: tmp, mountPath: /tmp }
  {{- range $.Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* The container of a command that acts on the cluster from outside, with member 0's settings. */}}
{{- define "pombal.tool" -}}
resources:
  requests: { cpu: 100m, memory: 128Mi }
  limits: { memory: 512Mi }
{{ include "pombal.container" (list . (printf "%s-0" (include "pombal.name" .))) }}
{{- end }}

{{- define "pombal.claimSpec" -}}
accessModes: [ReadWriteOnce]
resources: { requests: { storage: {{ .Values.persistence.size }} } }
{{- with .Values.persistence.storageClassName }}
storageClassName: {{ . | quote }}
{{- end }}
{{- end }}

{{/* Traefik skips unready pods even under publishNotReadyAddresses, unless it goes through the Service's own address. */}}
{{- define "pombal.toUnreadyPods" -}}
traefik.ingress.kubernetes.io/service.nativelb: "true"
{{- end }}
