{{- $name := include "pombal.name" . }}
# Members find each other through this one, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-peers
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
    app.kubernetes.io/component: peers
spec:
  clusterIP: None
  ipFamilyPolicy: {{ .Values.ipFamilyPolicy | default "PreferDualStack" }}
  publishNotReadyAddresses: true
  selector:
    {{- include "pombal.members" . | nindent 4 }}
  ports:
    - { name: peers, port: 7400, targetPort: peers }
    - { name: admin, port: 7401, targetPort: admin }
{{- range $service, $hosts := include "pombal.routes" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $service }}
  labels:
    {{- include "pombal.labels" $ | nindent 4 }}
  {{- if include "pombal.endsTls" $ }}
  annotations:
    {{- merge (dict "external-dns.alpha.kubernetes.io/hostname" (first $hosts)) $.Values.expose.annotations | toYaml | nindent 4 }}
  {{- else if ne $service $name }}
  annotations:
    {{- include "pombal.toUnreadyPods" $ | nindent 4 }}
  {{- end }}
spec:
  type: {{ if include "pombal.endsTls" $ }}LoadBalancer{{ else }}ClusterIP{{ end }}
  ipFamilyPolicy: {{ $.Values.ipFamilyPolicy | default "PreferDualStack" }}
  ports:
    - { name: api, port: {{ if include "pombal.endsTls" $ }}443{{ else }}80{{ end }}, targetPort: api }
  selector:
    {{- include "pombal.members" $ | nindent 4 }}
    {{- if ne $service $name }}
    statefulset.kubernetes.io/pod-name: {{ $service }}
  # A member without a quorum is unready, and must still hear publishers.
  publishNotReadyAddresses: true
    {{- end }}
{{- end }}
{{- if eq .Values.expose.kind "ingress" }}
---
# What the shared names fall back on while no member is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-any
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
  annotations:
    {{- include "pombal.toUnreadyPods" . | nindent 4 }}
spec:
  ipFamilyPolicy: {{ .Values.ipFamilyPolicy | default "PreferDualStack" }}
  publishNotReadyAddresses: true
  selector:
    {{- include "pombal.members" . | nindent 4 }}
  ports:
    - { name: api, port: 80, targetPort: api }
{{- end }}
