{{- $routes := include "pombal.routes" . | fromYaml }}
{{- if eq .Values.expose.kind "ingress" }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.expose.annotations }}
spec:
  {{- with .Values.expose.ingressClassName }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - hosts: {{ keys $routes | sortAlpha | toJson }}
      {{- with include "pombal.tlsSecret" . }}
      secretName: {{ . | quote }}
      {{- end }}
  rules:
    {{- range $host, $service := $routes }}
    - host: {{ $host }}
      http:
        paths:
          - { path: /, pathType: Prefix, backend: { service: { name: {{ $service }}, port: { name: api } } } }
    {{- end }}
{{- else if eq .Values.expose.kind "gateway" }}
{{- range $host, $service := $routes }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $service }}
  labels:
    {{- include "pombal.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.expose.annotations }}
spec:
  parentRefs: {{ toJson $.Values.expose.gatewayParentRefs }}
  hostnames: [{{ $host }}]
  rules:
    - backendRefs: [{ name: {{ $service }}, port: 80 }]
      # Downloads and WebSockets last long.
      timeouts: { request: 0s }
{{- end }}
{{- end }}
{{- if .Values.tls.certManager.enabled }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
spec:
  secretName: {{ include "pombal.tlsSecret" . | quote }}
  dnsNames: {{ keys $routes | sortAlpha | toJson }}
  issuerRef: {{ toJson .Values.tls.certManager.issuerRef }}
{{- end }}
