{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- merge (deepCopy .Values.monitoring.labels) (include "pombal.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  # Makes the job "pombal", as the alerts expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "pombal.release" . | nindent 6 }}
      app.kubernetes.io/component: peers
  endpoints: [{ port: admin, interval: 15s }]
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- merge (deepCopy .Values.monitoring.labels) (include "pombal.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "docs/runbooks.md" (printf "%s/runbooks.md" .Values.monitoring.docsUrl) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pombal.name" . }}-dashboard
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  pombal.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
