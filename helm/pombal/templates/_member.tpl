{{/* A member's pod. */}}
{{- define "pombal.memberPod" -}}
metadata:
  labels:
    {{- merge (include "pombal.members" . | fromYaml) .Values.podLabels (.Values.commonLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "checksum/settings" (include "pombal.settings" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 4 }}
spec:
  {{- include "pombal.pod" . | nindent 2 }}
  terminationGracePeriodSeconds: 45
  affinity: {{ toJson .Values.affinity }}
  priorityClassName: {{ .Values.priorityClassName | quote }}
  topologySpreadConstraints:
    {{- range $key, $rule := dict "kubernetes.io/hostname" .Values.spread.hosts "topology.kubernetes.io/zone" .Values.spread.zones }}
    - topologyKey: {{ $key }}
      whenUnsatisfiable: {{ $rule }}
      maxSkew: 1
      {{- if eq $rule "DoNotSchedule" }}
      # The most members there can be. Without it, members would share hosts wherever there are too few.
      minDomains: 5
      {{- end }}
      labelSelector:
        matchLabels:
          {{- include "pombal.members" $ | nindent 10 }}
    {{- end }}
  containers:
    - args: [serve]
      ports:
        - { name: api, containerPort: 8080 }
        - { name: peers, containerPort: 7400 }
        - { name: admin, containerPort: 7401 }
      # Opening a large folder can take minutes. Only readiness depends on the other members.
      startupProbe: { httpGet: { path: /healthz, port: admin }, periodSeconds: 2, failureThreshold: 450 }
      livenessProbe: { httpGet: { path: /healthz, port: admin }, timeoutSeconds: 5, failureThreshold: 6 }
      # With api.serve_stale, a member that has lost its quorum still has answers to give.
      readinessProbe: { httpGet: { path: "/readyz?stale=ok", port: admin }, periodSeconds: 3, timeoutSeconds: 2 }
      # So that proxies have dropped the pod before it closes its port.
      lifecycle: { preStop: { sleep: { seconds: 5 } } }
      resources: {{ toJson .Values.resources }}
      {{- include "pombal.container" (list . "$(POD_NAME)") | nindent 6 }}
        - { name: data, mountPath: /var/lib/pombal }
        {{- if include "pombal.endsTls" . }}
        - { name: tls, mountPath: /etc/pombal/tls, readOnly: true }
        {{- end }}
  volumes:
    {{- include "pombal.volumes" . | nindent 4 }}
    {{- if include "pombal.endsTls" . }}
    - name: tls
      secret: { secretName: {{ include "pombal.tlsSecret" . | quote }}, defaultMode: 288 }
    {{- end }}
{{- end }}

{{/*
Fails if restarting the members now would stop one while another is down. A StatefulSet with parallel pods restarts them
from the highest number down, and looks neither at the lower numbers nor at the disruption budget.
Takes the chart and the number of members that stay.
*/}}
{{- define "pombal.requireSafeRestart" -}}
{{- $ := first . }}
{{- $unready := "" }}
{{- range $number := until (int (last .)) }}
{{- $name := printf "%s-%d" (include "pombal.name" $) $number }}
{{- $pod := lookup "v1" "Pod" $.Release.Namespace $name }}
{{- $isReady := false }}
{{- range dig "status" "conditions" list $pod }}
{{- if and (eq .type "Ready") (eq .status "True") (not $pod.metadata.deletionTimestamp) }}
{{- $isReady = true }}
{{- end }}
{{- end }}
{{- if not $isReady }}
{{- $unready = $name }}
{{- else if $unready }}
{{- fail (printf "%s is not ready, and this upgrade would also take %s down. Wait for it or mend it first, or set restartWhileUnready=true" $unready $name) }}
{{- end }}
{{- end }}
{{- end }}
